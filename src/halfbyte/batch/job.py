"""Everything that a batch run is asked to do."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from halfbyte.batch.columns import PromptColumns
from halfbyte.batch.decoding import Decoding
from halfbyte.batch.formats import FormatName
from halfbyte.batch.prompts import Prompting
from halfbyte.checkpoint.locate import existing
from halfbyte.images.policy import MediaPolicy
from halfbyte.options import SETTINGS, Settings


@dataclass(frozen=True, kw_only=True)
class BatchJob:
    settings: Settings
    src: str  # a path, or - for standard input
    output: str  # a path, or - for standard output
    encoding: str | None = None
    format: FormatName | None = None  # None: as the input's name and first lines suggest
    delimiter: str | None = None  # None: as a table's header suggests
    columns: PromptColumns = field(default_factory=PromptColumns)
    decoding: Decoding = field(default_factory=Decoding)
    prompting: Prompting = field(default_factory=Prompting)
    media: MediaPolicy = field(default_factory=MediaPolicy)
    configs: tuple[Path, ...] = ()  # with any, the checkpoint's own sampling defaults do not apply
    schema_file: str | None = None  # what --json-schema may have been read from
    log_file: Path | None = None
    subword_model: Path | None = None  # for an OpenNMT-py checkpoint, in place of the one beside it
    subword_model_required: bool = True  # unless it came with another model, in a config
    ignore_fields: tuple[str, ...] = ()  # of JSON Lines, which are not read as settings
    with_score: bool = False
    report_time: bool = False
    verbose: bool = False
    restart_if_changed: bool = False  # discard another run's saved answers, rather than refuse

    def named_inputs(self) -> dict[str, Path | int]:
        """Returns what the run reads besides the model's files, by the names that its user gave."""
        settings = self.settings
        names = {
            "--src": self.src,
            "the model": settings.model,
            "--chat-template": settings.chat_template,
            "--json-schema": self.schema_file,
            "--generation-config": settings.generation_config,
            "the generation config": Path(settings.generation_config, "generation_config.json"),
            "src_subword_model": self.subword_model,
            **{f"--config {path}": path for path in self.configs},
        }
        paths = {name: path for name, given in names.items() if given and (path := existing(given))}
        return paths | ({"--src": 0} if self.src == "-" else {})

    def identity(self) -> dict[str, Any]:
        """Returns the settings that the output depends on, under the names that are stored."""
        decisive = [name for name, option in SETTINGS.items() if option.changes_output]
        decoding, media = asdict(self.decoding), self.media
        return {
            **{name: getattr(self.settings, name) for name in decisive},
            **decoding.pop("sampling"),
            **decoding,
            **asdict(self.prompting),
            **asdict(self.columns),
            "ignore_fields": sorted(self.ignore_fields),
            "with_score": self.with_score,
            "allowed_media_domains": sorted(media.domains),
            "allowed_local_media_path": media.folder and str(media.folder),
        }
