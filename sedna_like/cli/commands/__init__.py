"""One module for each command. It defines a function, or a cyclopts App, of its own name."""
