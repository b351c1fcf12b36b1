"""When to compile, the graph, and its check. Imported only when used."""
