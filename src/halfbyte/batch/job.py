"""Everything that a batch run is asked to do."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from halfbyte.batch.decoding import Decoding
from halfbyte.batch.formats import FormatName
from halfbyte.batch.prompts import Prompting
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import SETTINGS, Settings


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    settings: Settings
    src: str  # a path, or - for standard input
    output: str  # a path, or - for standard output
    encoding: str | None = None
    format: FormatName | None = None  # None: as the input's name and first lines suggest
    decoding: Decoding = field(default_factory=Decoding)
    prompting: Prompting = field(default_factory=Prompting)
    media: MediaPolicy = field(default_factory=MediaPolicy)
    config: Path | None = None  # with one, the checkpoint's own sampling defaults do not apply
    subword_model: Path | None = None  # for an OpenNMT-py checkpoint, in place of the one beside it
    with_score: bool = False
    report_time: bool = False
    verbose: bool = False
    restart_if_changed: bool = False  # discard another run's saved answers, rather than refuse

    def identity(self) -> dict[str, Any]:
        """Returns the settings that the output depends on, under the names that are stored."""
        decisive = [name for name, option in SETTINGS.items() if option.changes_output]
        decoding, media = asdict(self.decoding), self.media
        return {
            **{name: getattr(self.settings, name) for name in decisive},
            **decoding.pop("sampling"),
            **decoding,
            **asdict(self.prompting),
            "with_score": self.with_score,
            "allowed_media_domains": sorted(media.domains),
            "allowed_local_media_path": media.folder and str(media.folder),
        }
