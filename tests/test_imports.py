"""No module of treadle imports itself by way of others. Imports inside functions and for types alone count too."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_import_circle():
    graph = grimp.build_graph("treadle", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "treadle.runs.run" in imports["treadle"]  # which is there for type checkers alone
    TopologicalSorter(imports).prepare()  # its CycleError lists the circle
