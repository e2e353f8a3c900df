"""The settings that choose a table's features."""

from dataclasses import dataclass

from ensemble_lib.core.errors import InputError
from ensemble_lib.core.settings.declaration import Settings, declare_setting
from ensemble_lib.core.settings.validation import parse_number

MAX_COLUMNS = 5_000
"""Maximum number of feature columns; a vector counts as one."""
MAX_WEIGHT = 1_000
"""Upper bound of a `feature_weight`."""
TFIDF = "tfidf"
"""The `text_model` that is fitted to the table itself."""


@dataclass(frozen=True, kw_only=True)
class MissingSettings(Settings):
    """Missing values, besides empty cells, NA and similar."""

    missing: tuple[str, ...] = declare_setting((), "Additional missing-value strings and codes.")


@dataclass(frozen=True, kw_only=True)
class DescribeSettings(Settings):
    """Cluster profiles."""

    describe: tuple[str, ...] = declare_setting(
        (), "Columns to profile, such as churn; not features, but for `text`."
    )


@dataclass(frozen=True, kw_only=True)
class WeightSettings(Settings):
    """Row weights."""

    row_weight: str | None = declare_setting(
        None, "Column of weights, never a feature; a row of weight w counts as w rows."
    )


@dataclass(frozen=True)
class ColumnSettings(WeightSettings, DescribeSettings, MissingSettings):
    """Feature selection. Names are case-insensitive."""

    features: tuple[str, ...] = declare_setting(
        (), "Feature columns; default: all measurements and categories."
    )
    exclude: tuple[str, ...] = declare_setting((), "Non-feature columns.")
    categorical: tuple[str, ...] = declare_setting((), "Categorical columns, such as codes.")
    ordinal: dict[str, list[str]] = declare_setting(
        {}, "COLUMN=low,mid,high orders a column's levels; COLUMN may be a pattern such as q*."
    )
    tags: tuple[str, ...] = declare_setting(
        (), "Columns whose cells hold several values, separated by commas, semicolons or bars."
    )
    text: tuple[str, ...] = declare_setting((), "Free-text columns to cluster by their meaning.")
    text_model: str = declare_setting(
        "minishlab/potion-base-8M",
        "A model2vec model's hub name or directory, or 'tfidf', which needs no download.",
    )
    feature_weight: dict[str, str] = declare_setting(
        {}, "COLUMN=2 doubles that column's differences after scaling; 0 ignores them."
    )
    hints: str | None = declare_setting(
        None, "Column that labels a few rows, never a feature; each label gets its own cluster."
    )
    group_by: tuple[str, ...] = declare_setting(
        (), "Key columns, never features; each group of rows gets its own model and k."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parse_feature_weights()
        for name, levels in self.ordinal.items():
            distinct = {level.strip() for level in levels} - {""}
            if not 2 <= len(distinct) == len(levels):
                raise InputError(
                    f"The --ordinal levels of {name!r} must be two or more distinct values, "
                    f"not {levels}."
                )

    @property
    def text_columns(self) -> tuple[str, ...]:
        """The columns whose cells a reader must not parse as numbers."""
        return (*self.categorical, *self.tags, *self.text, *filter(None, [self.hints]))

    def parse_feature_weights(self) -> dict[str, float]:
        """Return `feature_weight` with its values parsed as floats."""
        return {
            name: parse_number(f"The --feature-weight of {name!r}", weight, float, 0, MAX_WEIGHT)
            for name, weight in self.feature_weight.items()
        }
