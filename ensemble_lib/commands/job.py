"""A command's request, its state while it runs, and its result."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ensemble_lib.commands.key_columns import hide_key_columns
from ensemble_lib.commands.previous_run import PreviousRun
from ensemble_lib.core.errors import InputError
from ensemble_lib.core.json_types import Record
from ensemble_lib.core.progress import Progress
from ensemble_lib.core.settings.declaration import Settings
from ensemble_lib.core.settings.output_settings import OutputSettings
from ensemble_lib.core.settings.read_settings import CATALOG_PREFIX, ReadSettings
from ensemble_lib.engines.base import Engine
from ensemble_lib.engines.rows import Rows
from ensemble_lib.engines.store import Location
from ensemble_lib.io.output import check_no_overlap, find_output, read_record
from ensemble_lib.io.reading.input_reader import read_source
from ensemble_lib.io.reading.source import ReadHints, Source
from ensemble_lib.model.label_model import AnyModel

if TYPE_CHECKING:
    from ensemble_lib.engines.spark.catalog import CatalogTable
    from ensemble_lib.fitting.fit_result import Fit

Group = TypeVar("Group", bound=Settings)


@dataclass(frozen=True)
class Request:
    """A parsed command line or Python call."""

    command: str
    given: Mapping[str, Any]
    """The settings that the user chose, without defaults."""
    source: str
    """INPUT, or the display name of `rows`."""
    output: str | None
    """None keeps the result in memory."""
    rows: Rows | None = None
    """An open table, which replaces reading `source`."""
    fitted: str | PreviousRun | None = None
    previous: str | PreviousRun | None = None
    recipe: Any = None
    """A `Recipe`, or the `[recipe]` table of a settings file."""
    key_columns: tuple[str, ...] = ()
    """The columns of `rows` that hold a frame's index."""
    is_filtered: bool = False
    """Whether `where` has already been applied to `rows`."""


class CommandResult(NamedTuple):
    record: Record
    """The command's run.json entries."""
    model: AnyModel | None = None
    fit: "Fit | None" = None
    """The report's input."""


class JobDirectories(NamedTuple):
    output: Location
    staged: Location
    """Becomes OUTPUT when the job publishes."""
    scratch: Location
    """Deleted when the attempt ends."""


@dataclass
class Job:
    """The state of one attempt of a command that turns INPUT into OUTPUT."""

    engine: Engine
    progress: Progress
    request: Request
    given: Mapping[str, Any]
    """The settings that the user chose, and those inherited from a previous run."""
    directories: JobDirectories | None = None
    """None if the job has no OUTPUT."""
    output_table: "CatalogTable | None" = None
    """The catalog table that also receives the assignments."""
    previous_record: Record | None = None
    """The record whose row count the `max_row_change` gate compares with."""
    used_settings: dict[str, Any] = field(default_factory=dict)
    """All settings resolved so far, defaults included."""
    continues_output: bool = False
    """Whether the cluster numbers are inherited from the run in OUTPUT."""
    inherited_names: Mapping[int, str] = field(default_factory=dict)
    """Names by cluster number, from a previous run with the same clusters."""
    assignments: Rows | None = None
    """The staged or cached assignments."""
    lazy_assignments: Rows | None = None
    """The assignments, recomputed from the input on every read."""

    def resolve_settings(self, group: type[Group]) -> Group:
        """Build a settings group from `given` and its defaults, and record it for run.json."""
        settings = group.from_mapping(self.given)
        self.used_settings.update(asdict(settings))
        return settings

    def read_input(
        self, text_columns: tuple[str, ...] = (), default_decimal_mark: str | None = None
    ) -> Source:
        """Open the request's input with these parsing hints, and report the reader's warnings."""
        request = self.request
        output_format = self.resolve_settings(OutputSettings).output_format
        hints = ReadHints(
            text_columns,
            default_decimal_mark,
            ordered=output_format in ("csv", "xlsx"),
            keep_raw_text=output_format == "csv",
        )
        path_or_rows = request.source if request.rows is None else request.rows
        if request.rows is None and self.given.get("group_by"):
            path_or_rows = self._find_assignments(request.source)
        settings = self.resolve_settings(ReadSettings)
        if request.is_filtered:
            settings = replace(settings, where=None)
        with self.progress.time_stage("read"):
            source = read_source(self.engine, path_or_rows, settings, hints)
        for warning in source.warnings:
            self.progress.warn(warning)
        # `predict` chooses no features: its model selects them by name.
        if request.key_columns and request.command != "predict":
            return hide_key_columns(source, request.key_columns, self.given)
        return source

    def _find_assignments(self, source: str) -> str:
        """Return the path of the rows in `source` if that is an OUTPUT, and otherwise `source`."""
        with suppress(InputError, OSError):  # a database or a catalog table
            if not source.startswith(CATALOG_PREFIX) and read_record(
                self.engine.resolve_location(source)
            ):
                return f"{source.rstrip('/')}/assignments"
        return source

    def locate_previous_output(self, path: str) -> Location | None:
        """Resolve the `--previous` path; return None if it names OUTPUT and that holds no run yet.

        If it names OUTPUT, this also sets `continues_output`.
        """
        location = self.engine.resolve_location(path).resolve_symlinks()
        if self.directories and location == self.directories.output:
            self.continues_output = self.previous_record is not None
            return location if self.continues_output else None
        previous = find_output(location)
        if self.directories:
            check_no_overlap(self.directories.output, [previous], "the previous output")
        return previous

    def load_previous_run(self) -> PreviousRun | None:
        """Return the run that `--previous` names, or None if there is none yet."""
        if not isinstance(previous := self.request.previous, str):
            return previous
        output = self.locate_previous_output(previous)
        return None if output is None else PreviousRun.load(output)


Command = Callable[[Job], CommandResult]
