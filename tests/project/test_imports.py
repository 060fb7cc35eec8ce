import graphlib

import grimp


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("actforge", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(imports) > 200
    graphlib.TopologicalSorter(imports).prepare()
