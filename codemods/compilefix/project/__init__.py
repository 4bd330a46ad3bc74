"""The files of a project, with their imports, names, classes and call graph."""
