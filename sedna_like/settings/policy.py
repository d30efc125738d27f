"""A site's privacy policy: the settings and rules that decide what it sends to the aggregator."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from sedna_like.errors import EstimatorError, InputError, SednaLikeError, SetupError, printable
from sedna_like.settings.checks import check_above_zero, check_budget, check_count

logger = logging.getLogger(__name__)

Kind = Literal["categories", "statistics", "metrics", "histograms", "errors"]
"""The kinds of information, other than weights, that a site can send to the aggregator or withhold.
"categories" covers class names as well as the values of text columns."""

SMALLEST_GROUP, LARGEST_GROUP = 3, 32
"""The fewest and the most sites whose masked updates are summed together in secure aggregation."""

MASKABLE: frozenset[Kind] = frozenset(("statistics", "metrics", "histograms"))
"""The kinds of information that are sums over rows, and which secure aggregation can hide."""

DEFAULT_MIN_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    """A worker's privacy settings. Nothing that the aggregator sends can loosen them."""

    min_count: int | None = None
    """Do not send the aggregator any category value, class name, column statistic or metric that
    comes from fewer of this site's rows than this. The default is 3, and 1 turns the rule off.
    Setting it explicitly above 1 also withholds histograms and error messages, and drops the rows
    of rare classes that are not among the job's classes."""
    withhold: tuple[Kind, ...] = ()
    """The kinds of information, such as metrics or error messages, that this site must not send to
    the aggregator. If errors are withheld, a failure is reported only by its exception's type."""
    disclose: tuple[Kind, ...] = ()
    """The kinds of information to send to the aggregator even though the defaults or other privacy
    settings would withhold them, such as the full text of errors, or this site's own metrics in a
    job with secure_aggregation."""
    lock_params: bool = False
    """Keep the hyperparameters that this worker has set, even if the aggregator sends other values
    for them. A site that requires secure aggregation then also refuses any that it has not set."""
    audit_log: str | Path | None = None
    """A file in which each message is logged as a line of JSON, before it leaves this site or, if
    it is from the aggregator, before the site acts on it."""
    require_secure_aggregation: bool = False
    """Take part only in a job with secure_aggregation, and never send an update, a metric or a
    column statistic unmasked, unless `disclose` names it."""
    peers: tuple[str, ...] = ()
    """The only other sites whose updates secure aggregation may sum with this site's. Give the hash
    of each site's public key, as `certs request` prints it. Like min_peers, this setting implies
    require_secure_aggregation."""
    min_peers: int = SMALLEST_GROUP - 1
    """The fewest other sites whose updates secure aggregation must sum with this site's."""
    epsilon: float | None = None
    """Train with DP-SGD, so that each row has differential privacy with this epsilon. It is the
    total budget for all the jobs that the ledger file records. It needs delta and ledger."""
    delta: float | None = None
    """The delta of DP-SGD's differential privacy in each job, well below 1 / rows, such as 1e-5."""
    ledger: str | Path | None = None
    """The file that records how much of the privacy budget has been spent on this data set. Keep it
    secret, and never delete it."""
    gradient_clip: float = 1.0
    """With epsilon, the norm to which DP-SGD clips each row's gradient."""

    def __post_init__(self) -> None:
        if self.min_count is not None:
            check_count(self.min_count, "min_count", 1, 10**12)
        for setting in ("withhold", "disclose"):
            given = getattr(self, setting) or ()
            kinds = tuple(given) if isinstance(given, list | tuple | set) else (given,)
            if not all(kind in get_args(Kind) for kind in kinds):
                choices = ", ".join(get_args(Kind))
                raise InputError(f"{setting} is {given!r}. Give a list of some of: {choices}.")
            object.__setattr__(self, setting, kinds)
        if both := set(self.withhold) & set(self.disclose):
            raise InputError(f"withhold and disclose both name {min(both)}. Leave it out of one.")
        check_budget(self, "epsilon", "delta", "ledger")
        check_above_zero(self.gradient_clip, "gradient_clip")
        if self.gradient_clip != 1 and not self.epsilon:
            raise InputError("gradient_clip has no effect without epsilon.")
        check_count(self.min_peers, "min_peers", SMALLEST_GROUP - 1, LARGEST_GROUP - 1)
        peers = [self.peers] if isinstance(self.peers, str) else self.peers or ()
        object.__setattr__(self, "peers", tuple(str(peer).lower() for peer in peers))
        if odd := [peer for peer in self.peers if not re.fullmatch("[0-9a-f]{64}", peer)]:
            raise InputError(
                f"peers has {odd[0]!r}. Give the hash of each site's key, in 64 hexadecimal digits."
            )


def demands_masking(settings: PolicySettings) -> bool:
    is_choosy = bool(settings.peers) or settings.min_peers >= SMALLEST_GROUP
    return settings.require_secure_aggregation or is_choosy


class SitePolicy:
    """A site's privacy rules: what it may send, and which hyperparameters the job may override."""

    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self.floor = settings.min_count or DEFAULT_MIN_COUNT
        """The fewest of the site's data rows that a category value, class name, column statistic or
        metric must come from before it may be sent to the aggregator. It is the `min_count`
        setting."""
        self.has_own_floor = (settings.min_count or 0) > 1
        self.withheld = _withheld_kinds(settings)
        self.masked_only: set[Kind] = set()
        """The kinds of information that may leave only inside a masked sum."""
        if demands_masking(settings):
            self.enter_masked_job()
        # With epsilon, no refusal may show a rare value, even if the common ones are disclosed.
        hides_classes = "categories" in self.withheld or bool(settings.epsilon)
        self.is_strict = self.has_own_floor or hides_classes
        """Whether the site silently drops its rows of any class that the job does not list, and
        whose name the site keeps private. If False, such rows make the worker fail, which reveals
        to the aggregator that the site has an unlisted class."""
        self._overridden: set[str] = set()

    def enter_masked_job(self) -> None:
        """From now on, let metrics and statistics leave only under masks, unless disclosed."""
        self.masked_only = set(MASKABLE) - self.withheld - set(self.settings.disclose)

    def allows(self, kind: Kind, rows: float) -> bool:
        """Say whether the site may send information of this `kind`, computed from `rows` rows.

        It may not if the kind is withheld, or if `rows` is below the site's `min_count`.
        """
        return kind not in self.withheld and (rows >= self.floor or self.floor == 1)

    @property
    def allows_evaluation(self) -> bool:
        """Whether the site may evaluate models: not if it uses DP-SGD and withholds metrics.

        Even a failed evaluation could reveal something about a row.
        """
        return not (self.settings.epsilon and "metrics" in self.withheld)

    def text_of(self, error: BaseException | None) -> str:
        """Return as much of an error's message as the site may send to the aggregator."""
        if "errors" in self.settings.disclose:
            return str(error)
        if "errors" not in self.withheld and isinstance(error, SednaLikeError) and error.shareable:
            return error.shareable
        raised = error.__cause__ if isinstance(error, EstimatorError) else None
        return f"{type(raised or error).__name__} (its text is only in the site's own log)"

    def locked(self, own: Mapping[str, Any]) -> set[str]:
        """Return the names of the site's `own` hyperparameters that the aggregator cannot override.

        With `lock_params` all are locked, and with DP-SGD `batch_size` and `epochs` are.
        """
        planned = {"batch_size", "epochs"} if self.settings.epsilon else set()
        return set(own) if self.settings.lock_params else own.keys() & planned

    def overriding(
        self, own: Mapping[str, Any], sent: Mapping[str, Any], is_masked: bool
    ) -> dict[str, Any]:
        """Return the hyperparameters `sent` by the aggregator, except any the site has locked.

        `own` holds the values that the site has set itself.
        """
        locked = self.locked(own)
        disputed = [name for name in sent if name in own and repr(own[name]) != repr(sent[name])]
        for name in sorted(set(disputed) - self._overridden):
            self._overridden.add(name)
            logger.warning(
                "This site keeps its %s, and ignores the aggregator's %s."
                if name in locked
                else "This site has set %s, but the aggregator overrides it with %s. To "
                "forbid that, set lock_params.",
                *(printable(f"{name}={values[name]!r}", 100) for values in (own, sent)),
            )
        # A site that alone ignored a learning rate of 0 would be all that is in its group's sum.
        if disputed and is_masked and self.settings.lock_params:
            raise SetupError(
                f"The aggregator sets {printable(disputed[0], 80)}, which this site has locked to "
                "another value. In a masked job that could single out its update. Agree on one."
            )
        # Any other hyperparameter, such as a class weight, could reduce the sum to a single row.
        is_listed_only = self.settings.lock_params and demands_masking(self.settings)
        if is_listed_only and (unlisted := sorted(sent.keys() - own.keys())):
            raise SetupError(
                f"The aggregator sets {printable(unlisted[0], 80)}, which this site has not "
                "listed. With masks and lock_params, it takes only hyperparameters that it has set "
                "itself. Give the worker the same value with --param, or leave it out at the "
                "aggregator."
            )
        return {name: value for name, value in sent.items() if name not in locked}


def _withheld_kinds(settings: PolicySettings) -> set[Kind]:
    """Return the kinds of information that a site must not send to the aggregator.

    They are those in its `withhold` setting, and those that its other privacy settings imply. For
    example, `epsilon` implies all kinds, since they would leak what DP-SGD protects.
    """
    implied: set[Kind] = set(get_args(Kind)) if settings.epsilon else set()
    if (settings.min_count or 0) > 1:
        # An exception can quote one row, and a histogram's bin can hold just one.
        implied |= {"errors", "histograms"}
    if "categories" in settings.withhold:
        implied.add("errors")
    if "metrics" in settings.withhold:
        implied.add("histograms")
    return set(settings.withhold) | (implied - set(settings.disclose))
