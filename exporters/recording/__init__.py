"""Recording a module's calls, and replacing the module with a bundle."""
