"""The setting that makes a refit's overrides permanent."""

from dataclasses import dataclass

from ensemble_lib.core.settings.declaration import Settings, declare_setting


@dataclass(frozen=True)
class OverrideSettings(Settings):
    """A gate or filter that overrides that of `--previous` lasts for one run."""

    save_overrides: bool = declare_setting(
        False, "Make this run's gates and --where the standard of later refits."
    )
