"""The subcommands of `sedna-like`. Each module defines a function or cyclopts App of its name."""
