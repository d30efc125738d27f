"""The subcommands of `sedna-like`, one per module.

Each module defines its command as a function or a cyclopts `App` with the same name as the module.
"""
