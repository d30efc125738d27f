"""Build a job's shared data schema from the sites' descriptions, and check each site against it."""

import math
import tomllib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from sedna_like.data.masks import mask_mismatch
from sedna_like.data.names import key_of, listed, places_in, repeated, union_of
from sedna_like.data.readers import files
from sedna_like.data.schema.description import Description
from sedna_like.data.schema.encoding import Schema, with_classes
from sedna_like.errors import InputError, printable

MAX_SCALING_BYTES = 4 * 2**20 - 2**14
"""The largest JSON size of a job's schema once it includes each column's mean and deviation. It is
just under 4 MiB, so that the schema fits in one gRPC message."""


def agree(
    descriptions: Mapping[str, Description],
    declared: Schema | None = None,
    *,
    standardize: bool = False,
) -> Schema:
    """Build the job's schema (columns, categories, classes) from the sites' data descriptions.

    Whatever the user has `declared` takes precedence. Otherwise the columns are the set that most
    sites have, in the order used by the alphabetically first of those sites. Classes and categories
    are the sorted union of the sites' values. A site whose columns or image format do not match is
    ignored. With `standardize` and no declared scaling, each column gets the placeholder mean 0 and
    deviation 1, until `with_scaling` sets the real ones.
    """
    schema = declared or Schema()
    pools = standardize and not schema.mean
    # In name order, so that the schema does not depend on who arrives first.
    sites = [descriptions[name] for name in sorted(descriptions)]
    if pools and not (sites := [site for site in sites if site.width]):
        raise InputError(
            "The job standardises its inputs, but no site's are a table or one array of numbers. "
            "Give the sites such data, or run the job without standardize."
        )
    leader = _typical(sites, by_width=pools)
    # A scaling without column names still fixes how many columns there are, and that none is text.
    has_form = schema.columns or (
        schema.mean and (leader.categories or _width_mismatch(leader, schema))
    )
    if not has_form:
        categories: dict[str, tuple[str, ...]] = dict.fromkeys(leader.categories, ())
        schema = replace(schema, columns=leader.columns, categories=categories)
    if pools:
        _check_channels_are_last(sites, leader)
        width = len(schema.columns) or leader.width or 0
        schema = replace(schema, mean=(0.0,) * width, deviation=(1.0,) * width)
    if leader.images:
        # A starting model can be trained at another image size, but not at another pixel range.
        pixel_range = (schema.images or leader.images).pixel_range
        images = replace(leader.images, pixel_range=pixel_range)
        masks = [s.images.masks for s in sites if s.images and s.images == images]
        commonest = max(filter(None, masks), key=masks.count, default="")
        schema = replace(schema, images=replace(images, masks=commonest))
    sites = [site for site in sites if not _form_mismatch(site, schema)]
    named = [site.label_columns for site in sites if site.label_columns]
    votes = Counter(map(_keys, named))
    schema = replace(schema, label_columns=max(named, key=lambda n: votes[_keys(n)], default=()))
    sites = [site for site in sites if not _form_mismatch(site, schema)]
    are_text = sum(bool(s.labels) for s in sites) >= sum(s.numeric_labels for s in sites)
    if are_text and not schema.classes:
        schema = replace(schema, classes=union_of(site.labels for site in sites))
    sites = [site for site in sites if not _label_mismatch(site, schema)]
    if not has_form:
        values = [_categories_by_key(site) for site in sites]
        names = [name for name in schema.columns if name in schema.categories]
        united = {name: union_of(site.get(key_of(name), ()) for site in values) for name in names}
        schema = replace(schema, categories=united)
    _check_scaling_size(schema)
    return schema


def with_scaling(
    schema: Schema, means: Mapping[int, float], variances: Mapping[int, float]
) -> Schema:
    """Return a copy of `schema` with the mean and deviation by which each column is standardised.

    `means` and `variances` are computed over all sites' rows, and are keyed by column index.
    """
    mean, deviation = list(schema.mean), list(schema.deviation)
    for index, own in means.items():
        spread = math.sqrt(variances[index])
        # A constant column has no spread but rounding's, which must not be magnified.
        deviation[index] = spread if spread > max(abs(own) * 1e-12, 1e-30) else 1.0
        mean[index] = own
    schema = replace(schema, mean=tuple(mean), deviation=tuple(deviation))
    _check_scaling_size(schema)
    return schema


def merged(descriptions: Mapping[str, Description]) -> Description:
    """Merge several sites' data descriptions into one that describes them as a single site.

    A site is left out if its data does not fit the schema that `agree` builds from all of them.
    """
    schema = agree(descriptions)
    sites = [site for _, site in sorted(descriptions.items()) if not mismatch(site, schema)]
    width = _typical(sites, by_width=True).width
    return Description(
        columns=schema.columns,
        labels=schema.classes,
        text_labels=any(site.text_labels for site in sites),
        numeric_labels=any(site.numeric_labels for site in sites),
        label_columns=schema.label_columns,
        categories=schema.categories,
        width=width,
        channels_may_come_first=_channels_may_come_first(sites, width),
        images=schema.images,
    )


def inherited(
    schema: Schema, sites: Collection[Description], *, standardize: bool, keeps_classes: bool
) -> Schema:
    """Return the data schema of a job's initial model, less the parts that do not fit the sites.

    The model's columns, categories and scaling are kept if the sites' data has any of those
    columns. If the columns have no names, the scaling is kept only with `standardize`, because
    unnamed arrays may have been scaled already. The model's classes are kept if the sites have any
    of them, and the sites' new classes are then appended. With `keeps_classes`, the model's classes
    stay exactly as they are.
    """
    names = {key_of(name) for site in sites for name in site.columns}
    if names and schema.columns:
        keeps_inputs = not names.isdisjoint(map(key_of, schema.columns))
    else:
        keeps_inputs = standardize and not schema.categories
    if not keeps_inputs:
        schema = replace(schema, columns=(), categories={}, mean=(), deviation=())
    labels = [label for site in sites for label in site.labels]
    # Sites that report no class names (their labels are numbers, or withheld) cannot add classes.
    names_none = not labels and (schema.takes_class_numbers or any(s.text_labels for s in sites))
    if keeps_classes or names_none:
        return schema
    if len(new := _unknown(labels, schema.classes)) < len(set(labels)):
        # At the end, so that the old classes keep their numbers.
        return replace(schema, classes=(*schema.classes, *union_of([new])))
    return replace(schema, classes=(), takes_class_numbers=False)


def mismatch(description: Description, schema: Schema) -> str | None:
    """Explain how a site's data differs from the job's schema, or return None if it matches."""
    if difference := _form_mismatch(description, schema) or _label_mismatch(description, schema):
        return difference
    ours = _categories_by_key(description)
    for name, known in schema.categories.items():
        if unknown := _unknown(ours.get(key_of(name), ()), known):
            return (
                f"its column {listed([name])} holds {listed(unknown)}, but the job's "
                f"categories are {listed(known)}"
            )
    return None


def _channels_may_come_first(sites: Sequence[Description], width: int | None) -> bool:
    """Say whether no site whose inputs have this `width` shows that their channels come last.

    Those sites train one model, so one clear shape settles it for all.
    """
    return bool(width) and all(s.channels_may_come_first for s in sites if s.width == width)


def _check_channels_are_last(sites: Sequence[Description], leader: Description) -> None:
    """Raise `InputError` if standardising along the last axis might scale steps, not channels."""
    if _channels_may_come_first(sites, leader.width):
        raise InputError(
            f"standardize scales each of the {leader.width:,} places of the inputs' last axis, but "
            "their shape leaves open whether those are the channels, or steps or pixels. If they "
            "are the channels, name them at every site, with DataSource(x, y, columns=...) or "
            "--column-names. If the channels come first, also give numpy.moveaxis(x, 1, -1) as "
            "the data, and begin the model's forward() with x = x.movedim(-1, 1). If there is "
            "only one channel and no axis for it, give x[..., None]."
        )


def _typical(sites: Sequence[Description], *, by_width: bool) -> Description:
    """Choose the site whose data is most typical, and return the description of its data.

    The job's schema is based on it. It is the first site with the commonest combination of columns
    and image format. In a tie, a site with named columns wins. With `by_width`, the number of
    columns is part of that combination.
    """

    def form(site: Description) -> Hashable:
        columns, texts = (frozenset(map(key_of, n)) for n in (site.columns, site.categories))
        return columns, texts, site.images, site.width if by_width else None

    # Data that only an estimator can read matches any schema, so it has no vote.
    known = [site for site in sites if site.columns or site.width or site.images]
    votes = Counter(map(form, known))
    return max(known, key=lambda s: (votes[form(s)], bool(s.columns)), default=Description())


def _form_mismatch(site: Description, schema: Schema) -> str | None:
    """Explain how a site's columns, label columns or image format differ from the job's schema."""
    if site.columns and schema.columns:
        ours, theirs = set(map(key_of, site.columns)), set(map(key_of, schema.columns))
        differences = []
        if missing := [name for name in schema.columns if key_of(name) not in ours]:
            differences.append(f"lacks the job's columns {listed(missing)}")
        if extra := [name for name in site.columns if key_of(name) not in theirs]:
            differences.append(f"has the columns {listed(extra)}, which the job has not")
        if differences:
            return f"its data {', and '.join(differences)}"
    label, job_label = site.label_columns, schema.label_columns
    if label and job_label and _keys(label) != _keys(job_label):
        return f"its label is the column {listed(label)}, but the job's is {listed(job_label)}"
    ours, theirs = set(map(key_of, site.categories)), set(map(key_of, schema.categories))
    if names := [name for name in site.categories if key_of(name) not in theirs]:
        return f"its columns {listed(names)} hold text, but the job's do not"
    texts = [name for name, values in schema.categories.items() if not _are_codes(values)]
    if names := [name for name in texts if key_of(name) not in ours]:
        return f"the job's columns {listed(names)} hold text, but its data has no text there"
    if site.images and schema.images and site.images != schema.images:
        return f"its images are {site.images}, but the job's are {schema.images}"
    if difference := mask_mismatch(site.images, schema.images):
        return (
            f"its masks are {difference} like the job's, so one value could be two classes. Give "
            "every site the same --mask-values, with the values of all sites"
        )
    if difference := _width_mismatch(site, schema):
        return difference
    if schema.columns and site.width and not site.columns:
        return (
            f"its columns have no names, so they cannot be matched to the job's, "
            f"{listed(schema.columns)}. Name them, as in DataSource(x, y, columns=...)"
        )
    if site.columns and not schema.columns:
        return "its columns have names, but the job's have none, so they cannot be matched"
    return None


def _width_mismatch(site: Description, schema: Schema) -> str | None:
    width, own = len(schema.columns) or len(schema.mean), len(site.columns) or site.width
    if schema.mean and not own:
        return "the job standardises its inputs, but its data is not a table or an array"
    if width and own and own != width:
        return f"its data has {own} columns, but the job's has {width}"
    return None


def _label_mismatch(site: Description, schema: Schema) -> str | None:
    if site.labels and not schema.classes:
        return f"its labels are text ({listed(site.labels)}), but the job's are not"
    if unknown := _unknown(site.labels, schema.classes):
        return (
            f"its labels {listed(unknown)} are not among the job's classes "
            f"({listed(schema.classes)})"
        )
    if site.numeric_labels and schema.classes and not schema.takes_class_numbers:
        return (
            f"its labels are numbers, but the job's are text ({listed(schema.classes)}). To read "
            "a label as text, name it in `categories`"
        )
    return None


def _check_scaling_size(schema: Schema) -> None:
    if schema.mean and (size := len(msgspec.json.encode(schema))) > MAX_SCALING_BYTES:
        raise InputError(
            f"The scaling of {len(schema.mean):,} columns takes {size:,} bytes, but the limit is "
            f"{MAX_SCALING_BYTES:,}. Leave out standardize, and scale the inputs in the model."
        )


def _keys(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(key_of, names))


def _categories_by_key(site: Description) -> dict[str, tuple[str, ...]]:
    return {key_of(name): values for name, values in site.categories.items()}


def _unknown(texts: Sequence[str], known: Sequence[str]) -> list[str]:
    return sorted(set(texts) - places_in(known, texts).keys())


def _are_codes(categories: Sequence[str]) -> bool:
    """Say whether a column's category values are all integers, which may be stored as numbers."""
    return bool(categories) and all(text.lstrip("-").isdecimal() for text in categories if text)


_Texts = tuple[str | int, ...]


class _Scaling(msgspec.Struct, forbid_unknown_fields=True):
    """A column's declared scaling, by which each value becomes (value - mean) / deviation."""

    mean: float = 0.0
    deviation: float = 1.0


class _Declaration(msgspec.Struct, forbid_unknown_fields=True):
    """The contents of a TOML file that declares a job's schema."""

    format_version: Literal[1] = 1
    columns: tuple[str, ...] = ()
    classes: _Texts = ()
    categories: dict[str, _Texts] = {}
    scaling: dict[str, _Scaling] = {}


def read_declaration(location: str) -> Schema:
    """Read the TOML file in which a job declares its columns, classes and scaling."""
    text = files.read_text(location)
    try:
        return _schema_of(msgspec.convert(tomllib.loads(text), _Declaration))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{location} is not a schema: {printable(str(error)).rstrip('.')}. Write TOML with the "
            "lists `columns` and `classes`, and the tables `categories` and `scaling`."
        ) from error


def _schema_of(file: _Declaration) -> Schema:
    categories = {name: tuple(map(str, values)) for name, values in file.categories.items()}
    if twins := repeated(file.columns):
        raise ValueError(f"the columns {listed(twins)} have one name")
    if unknown := (categories.keys() | file.scaling.keys()) - set(file.columns):
        raise ValueError(f"`columns` lacks {listed(sorted(unknown))}")
    for name, values in categories.items():
        if not values or len(set(values)) < len(values) or name in file.scaling:
            raise ValueError(f"{listed([name])} needs each of its categories once, and no scaling")
    for name, each in file.scaling.items():
        if not (math.isfinite(each.mean) and 0 < each.deviation < math.inf):
            raise ValueError(f"{listed([name])} needs a finite mean, and a deviation above 0")
    scaling = [file.scaling.get(name, _Scaling()) for name in file.columns if file.scaling]
    schema = Schema(
        columns=file.columns,
        categories=categories,
        mean=tuple(each.mean for each in scaling),
        deviation=tuple(each.deviation for each in scaling),
    )
    return with_classes(schema, tuple(map(str, file.classes)))
