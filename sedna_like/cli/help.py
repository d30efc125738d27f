"""Format --help output: the essential flags come first, and the rest are grouped by subject."""

from collections import defaultdict
from dataclasses import fields
from typing import TYPE_CHECKING

from cyclopts.help import DefaultFormatter, HelpEntry, HelpPanel

from sedna_like.settings.backend import BackendSettings
from sedna_like.settings.policy import PolicySettings
from sedna_like.settings.reading import ReadingSettings

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions

_OBVIOUS_DEFAULTS = ("False", "()")
_MOST_UNGROUPED = 12


def _names_in(settings: type) -> str:
    return " ".join(field.name for field in fields(settings))


_SUBJECTS = {
    "Reading data": _names_in(ReadingSettings),
    "The starting model and the schema": "initial_model schema classes standardize",
    "Training": "strategy strategy_param hyperparameters after_round seed sample_size best_metric "
    "patience keep_last",
    "Privacy": f"{_names_in(PolicySettings)} dry_run secure_aggregation secure_range site_epsilon "
    "site_delta privacy_key",
    "Slow links and absent workers": "compression compression_step buffer_size max_staleness "
    "quorum round_timeout lost_after forget_after give_up_after state_dir start_afresh",
    "TLS and monitoring": "tls_dir insecure metrics_listen",
    "Backends, devices and fine-tuning": f"backend {_names_in(BackendSettings)}",
}
_SUBJECT_OF = {
    f"--{name.replace('_', '-')}": subject
    for subject, names in _SUBJECTS.items()
    for name in names.split()
    if name != "label"  # A first run on a table needs it.
}


class TidyFormatter(DefaultFormatter):
    """The formatter of --help, which groups a long list of flags by subject."""

    def __call__(self, console: "Console", options: "ConsoleOptions", panel: HelpPanel) -> None:
        if panel.format != "parameter":
            super().__call__(console, options, panel)
            return
        groups, is_long = defaultdict(list), len(panel.entries) > _MOST_UNGROUPED
        for entry in sorted(panel.entries, key=lambda entry: not entry.required):
            subject = _SUBJECT_OF.get(entry.names[0]) if is_long else None
            groups[subject].append(_tidied(entry))
        for subject in filter(groups.__contains__, (None, *_SUBJECTS)):
            shown = panel.copy(title=subject or panel.title, entries=groups[subject])
            super().__call__(console, options, shown)


def _tidied(entry: HelpEntry) -> HelpEntry:
    return entry.copy(
        # A setting's docstring arrives with the line breaks and indents of its source.
        description=" ".join(str(entry.description.primary_renderable).split()),
        default=None if entry.default in _OBVIOUS_DEFAULTS else entry.default,
    )
