"""The subcommands of `sedna-like`, one per module.

Each module defines its command as a function or a cyclopts `App` with the same name as the module.
"""

# Every command, under the heading that --help gives it.
BY_USER = {
    "For a researcher, on one machine": ("demo", "simulate", "evaluate", "predict"),
    "For a coordinator, who runs the jobs": (
        "certs",
        "aggregator",
        "hub",
        "jobs",
        "status",
        "history",
        "report",
    ),
    "For a site's administrator, beside the data": ("inspect", "worker", "site", "privacy"),
    "For a device engineer, who deploys a model": ("export", "models", "serve", "incremental"),
    "For an operator of networks and clusters": ("relay", "operator", "render"),
}
