"""Who may join: the workers that have applied, and what they are measured against."""

from dataclasses import dataclass

from sedna_like.data import Schema
from sedna_like.data.schema.agreement import mismatch
from sedna_like.data.schema.description import Description
from sedna_like.weights.layout import Layout


@dataclass
class Applicant:
    """A connected worker that is not enrolled yet."""

    instance: str
    evaluates: bool
    description: Description
    layout: Layout | None = None


class Admission:
    def __init__(self) -> None:
        self.applicants: dict[str, Applicant] = {}
        self.refusals: dict[str, str] = {}
        self.schema: Schema | None = None
        self.layout: Layout | None = None

    def review(self, name: str) -> Applicant | None:
        """Return the applicant if it is admitted. It may also be refused, or left to wait."""
        applicant = self.applicants[name]
        if self.schema is not None and (difference := mismatch(applicant.description, self.schema)):
            self._refuse(name, f"{difference}. Give every site the same columns and labels.")
        elif self.layout is not None and applicant.layout is not None:
            difference = applicant.layout.difference(self.layout, "the job's model")
            if difference is None:
                return self.applicants.pop(name)
            self._refuse(
                name,
                f"{difference}. Run the same estimator on every site, or start a new job with "
                "another --job or --store.",
            )
        return None

    def _refuse(self, name: str, reason: str) -> None:
        del self.applicants[name]
        self.refusals[name] = reason
