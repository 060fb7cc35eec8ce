"""Python imports this at startup when its directory is on PYTHONPATH. It installs the fake GPU's hooks."""

import fake_gpu

fake_gpu.install_hooks()
