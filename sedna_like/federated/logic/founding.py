"""From the first workers to the job's schema and layout."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sedna_like.data.schema import Description
from sedna_like.errors import InputError
from sedna_like.weights.layout import Layout


@dataclass
class Applicant:
    """A connected worker that is not enrolled yet."""

    instance: str
    evaluates: bool
    description: Description
    layout: Layout | None = None


def choose_layout(offers: Mapping[str, Layout], initial: Layout | None) -> Layout:
    """Take the most common layout that fits the initial model. Ties go by the workers' names."""
    layouts = [offers[name] for name in sorted(offers)]
    if initial is not None:
        differences = [
            layout.difference(initial, "initial_model", roles=False) for layout in layouts
        ]
        layouts = [
            layout for layout, differs in zip(layouts, differences, strict=True) if not differs
        ]
        if not layouts:
            raise InputError(
                f"initial_model fits no worker's model. On '{min(offers)}', {differences[0]}. "
                "Give weights of the model that the workers build."
            )
    return Counter(layouts).most_common(1)[0][0]
