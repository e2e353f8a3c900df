"""The parameter names of the settings in scikit-learn and pyspark.ml."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ensemble_lib.core.errors import EnsembleError
from ensemble_lib.core.settings.column_settings import ColumnSettings
from ensemble_lib.core.settings.declaration import Declaration, get_declarations
from ensemble_lib.core.settings.fit_settings import FitSettings


def _to_camel_case(name: str) -> str:
    first, *others = name.split("_")
    return first + "".join(word.title() for word in others)


SCIKIT_LEARN_NAMES = {"k": "n_clusters", "seed": "random_state"}
SPARK_ML_NAMES = {
    declaration.name: _to_camel_case(declaration.name)
    for declaration in (*get_declarations(FitSettings), *get_declarations(ColumnSettings))
    if declaration.name != "exclude"  # features are always named there
} | {
    "distance": "distanceMeasure",
    "n_members": "numMembers",
    "features": "featuresCols",
    "categorical": "categoricalCols",
    "describe": "describeCols",
    "row_weight": "weightCol",
}


def get_parameter_declarations(names: Mapping[str, str], *groups: type) -> dict[str, Declaration]:
    """Return the declarations of `groups` by parameter name; `names` maps those that differ."""
    return {
        names.get(declaration.name, declaration.name): declaration
        for group in groups
        for declaration in get_declarations(group)
    }


_FLAG = re.compile(r"""(?<![\w'"/-])(?<!spark-submit )--(no-)?([a-z]+(?:-[a-z]+)*)(?![\w'"])""")


def replace_flags_with_parameters(message: str, names: Mapping[str, str]) -> str:
    """Replace each command-line flag in `message` with its Python parameter name."""

    def format_parameter(flag: re.Match[str]) -> str:
        name = flag[2].replace("-", "_")
        return f"`{names.get(name, name)}{'=False' if flag[1] else ''}`"

    return _FLAG.sub(format_parameter, message)


@contextmanager
def translate_flags_in_errors(names: Mapping[str, str]) -> Iterator[None]:
    """Replace flags with parameter names in any `EnsembleError` that the block raises."""
    try:
        yield
    except EnsembleError as error:
        error.args = (replace_flags_with_parameters(str(error), names),)
        raise
