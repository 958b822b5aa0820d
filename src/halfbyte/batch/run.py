"""One run from start to end. Whatever can be refused is, before the model is loaded."""

import filecmp
import io
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from halfbyte.batch import first_release, identity
from halfbyte.batch.columns import PromptColumns
from halfbyte.batch.decoding import CandidateFinder
from halfbyte.batch.formats import (
    SUFFIXES,
    TABLES,
    FormatName,
    TextLines,
    detect_format,
    detect_table,
)
from halfbyte.batch.job import BatchJob
from halfbyte.batch.journal import Header, Journal
from halfbyte.batch.json_lines import JsonLines
from halfbyte.batch.output import (
    StreamWriter,
    Write,
    has_contents,
    publish,
    refuse_binary,
    refuse_overwriting,
    resolve_file,
    unused_name_beside,
    write_lines,
)
from halfbyte.batch.pipeline import Pipeline
from halfbyte.batch.prompts import PromptBuilder
from halfbyte.batch.report import RunStats, showing_progress
from halfbyte.batch.source import FileInput, Input, StreamInput, is_regular, open_input, spool
from halfbyte.batch.tables.rows import TableInput, TableRows
from halfbyte.batch.tables.writing import TableWriter
from halfbyte.batch.values import BatchError, LineFormat, LineResult
from halfbyte.checkpoint.plan import LoadPlan
from halfbyte.engine.grammar import from_json_schema
from halfbyte.frontend.frontend import Frontend
from halfbyte.frontend.local import LocalEngine
from halfbyte.frontend.startup import open_frontend, start_engine, vocabularies
from halfbyte.runtime.draft_model import DraftPlan, plan_draft
from halfbyte.runtime.startup import open_checkpoint

logger = logging.getLogger(__name__)

# Of a context that free memory decided. The rest lets a run resume with a little less.
_DEPENDABLE_SHARE = 0.9
_ALSO_THE_MODELS = (  # beside the files that decide the answers, or replaced for this run
    *("*.index.json", "*_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.json", "tekken.json", "vocab.json", "merges.txt", "chat_template.j*"),
)
_NEVER_WRITTEN = (".xlsx", ".xls", ".ods", ".gz", ".zst", ".zip")
_REMEDIES = ("ignore_fields", "override_generation_config", "hf_overrides")


def run_batch(job: BatchJob, open_log: Callable[[], None] = lambda: None) -> int:
    """Returns how many lines failed. Raises `HalfbyteError` if the run as a whole does.

    `open_log` is called once `job.log_file` is known to be none of the run's other files.
    """
    with ExitStack() as stack:
        run = _Run(job, stack, open_log)
        file = resolve_file(job.output)
        stats = run.to_stream() if file is None else run.to_file(file)
    stats.log_summary(with_times=job.report_time)
    if stats.failed:
        logger.error("%d of %d lines failed.", stats.failed, stats.lines)
    return stats.failed


class _Run:
    def __init__(self, job: BatchJob, stack: ExitStack, open_log: Callable[[], None]) -> None:
        self._job = job
        self._stack = stack
        self._name = "Standard input" if job.src == "-" else job.src
        self._open_log = open_log
        self._settings = job.settings
        self._draft: DraftPlan | None = None
        if job.configs and job.settings.generation_config == "auto":
            self._settings = replace(job.settings, generation_config="none")
        refuse_overwriting(job.output, job.log_file, job.named_inputs())

    def to_stream(self) -> RunStats:
        job, stack = self._job, self._stack
        file = open_input(job.src)
        name = self._stated_format(file)
        source: Input
        if is_regular(file) or name in TABLES:
            source = self._open_source(stack.enter_context(file), name, None)
        else:
            source = StreamInput(file, self._name, job.encoding)
        stream = stack.enter_context(closing(StreamWriter(job.output)))
        plan, frontend, format = self._open_text_side(name or self._guess_format(source))
        local = self._start_engine(plan, frontend)
        table = self._table_writer(source, frontend)
        keep, stats = table.streaming(stream) if table else stream.add, _stats_of(source)
        _answer(Pipeline(local, source, format), keep, stats, bar=not stream.is_terminal)
        return stats

    def to_file(self, output: Path) -> RunStats:
        job, stack = self._job, self._stack
        file = stack.enter_context(open_input(job.src))
        journal = stack.enter_context(closing(Journal(output)))
        earlier = journal.header()
        name = self._stated_format(file)
        if earlier and identity.predates_tables(earlier.run) and not job.restart_if_changed:
            # It read a file like prompts.csv line by line, and so must the rest of it.
            name = name if job.format or job.columns.names else None
        source = self._open_source(file, name, output.parent)
        if source.is_blank and has_contents(output):
            raise BatchError(
                f"{self._name} holds no prompt, so the earlier {job.output} is left alone. Give "
                "another --src, or delete that output."
            )
        name = name or self._guess_format(source)
        run: dict[str, Any] = {"input": source.digest, "format": name, **job.identity()}
        run["the model's name"] = job.settings.model if name == "openai" else None  # it is output
        run |= identity.describe_release()
        from_first_release = earlier is not None and identity.is_first_release(earlier.run)
        if earlier and from_first_release:
            # These may be needed now, to get past what that release passed over.
            earlier.run.update({key: run[key] for key in _REMEDIES})
        if earlier and not job.restart_if_changed:
            _refuse_if_any(identity.differences(earlier.run, run), journal)
            if from_first_release:  # its answers hold the model's thoughts, and so must the rest
                self._settings = replace(self._settings, reasoning_parser="none")

        plan, frontend, format = self._open_text_side(name)
        with ThreadPoolExecutor(1) as pool:  # while the files are in the page cache
            digesting = pool.submit(identity.digest_files, plan)
            local = self._start_engine(plan, frontend)
        files = digesting.result()
        run |= identity.describe_model(plan, frontend, files)
        run |= identity.describe_engine(local.engine)
        if earlier and from_first_release:
            for key in first_release.unchanged(earlier.run, job, plan, frontend, files):
                earlier.run[key] = run[key]

        pipeline, stats = Pipeline(local, source, format), _stats_of(source)
        if earlier and self._continues(earlier, Header(frontend.max_model_len, run), journal):
            identity.note_upgrade(earlier.run, run)
            frontend.max_model_len = earlier.context
            if from_first_release and isinstance(format, JsonLines):
                saved = journal.recover(format.needs_redoing)
            else:
                saved = journal.recover()
            for answer in saved:
                if pipeline.skip(answer.line):
                    stats.add(answer, resumed=True)
            logger.info("Resuming: %d of %d lines are done.", stats.lines, stats.total)
        else:
            chosen = job.settings.max_model_len or job.settings.kv_cache_memory
            if not chosen and frontend.max_model_len < plan.config.context:
                frontend.max_model_len = int(frontend.max_model_len * _DEPENDABLE_SHARE)
                logger.info("Using a context of %d, to be able to resume.", frontend.max_model_len)
            journal.begin(Header(frontend.max_model_len, run))
        try:
            _answer(pipeline, journal.add, stats, bar=True)
            table = self._table_writer(source, frontend)
            _publish(output, journal, stats, table.write if table else write_lines)
        except BaseException:
            logger.info("The answers to %d lines are kept in %s.", stats.lines, journal.path)
            raise
        journal.remove()
        return stats

    def _continues(self, earlier: Header, now: Header, journal: Journal) -> bool:
        changes = identity.differences(earlier.run, now.run)
        if now.context < earlier.context and not changes:
            changes = [
                f"the cache has shrunk, to a context of {now.context:,} tokens from "
                f"{earlier.context:,}"
            ]
        if not self._job.restart_if_changed:
            _refuse_if_any(changes, journal)
        elif changes:
            logger.warning("Starting again, since %s.", "; ".join(changes))
        return not changes

    def _stated_format(self, file: io.BufferedReader) -> FormatName | None:
        """Returns the format, unless only the input's lines can tell it."""
        job = self._job
        has_columns = bool(job.columns.names or job.delimiter)
        if job.format == "text" and has_columns:
            raise BatchError("Plain text has no columns; leave out --format text.")
        return job.format or detect_table(job.src, file.peek(5), has_columns=has_columns)

    def _guess_format(self, source: Input) -> FormatName:
        return detect_format(self._name, source.opening, by_content=not self._job.configs)

    def _open_source(
        self, file: io.BufferedReader, name: FormatName | None, folder: Path | None
    ) -> FileInput:
        if not is_regular(file):
            file = self._stack.enter_context(spool(file, folder))
        if name and name in TABLES:
            return TableInput(file, self._name, self._job, name)
        return FileInput(file, self._name, self._job.encoding)

    def _table_writer(self, source: Input, frontend: Frontend) -> TableWriter | None:
        if not isinstance(source, TableInput):
            return None
        kind = self._output_format(source.kind)
        return TableWriter(source, self._job, kind, reasons=frontend.chat.reasons)

    def _output_format(self, name: FormatName) -> FormatName:
        """Returns the input's format, or for a table the one that the output's name implies."""
        named = SUFFIXES.get(Path(self._job.output).suffix.lower(), name)
        if name not in TABLES:
            return name
        return "jsonl" if named == "parquet" and not resolve_file(self._job.output) else named

    def _open_text_side(self, name: FormatName) -> tuple[LoadPlan, Frontend, LineFormat]:
        job = self._job
        if job.settings.adapters and name != "openai":
            raise BatchError(
                "Only lines in OpenAI's batch format can choose among --lora-modules, by their "
                "model. Give the one adapter for this file as --adapter."
            )
        plan = open_checkpoint(self._settings)
        if job.subword_model and plan.tokenizer.onmt_vocab is not None:
            files = {"tokenizer.model": job.subword_model}
            plan = replace(plan, tokenizer=replace(plan.tokenizer, files=files))
        elif job.subword_model:
            _check_unused(job.subword_model, plan, required=job.subword_model_required)
        self._protect(identity.model_files(plan))
        self._draft = plan_draft(self._settings, plan)
        if self._draft:
            self._protect(identity.model_files(self._draft.plan))
        if output := resolve_file(job.output):
            refuse_binary(output, parquet=self._output_format(name) == "parquet")
        if job.log_file:
            refuse_binary(job.log_file)
        self._open_log()
        suffix = Path(job.output).suffix.lower()
        if name not in TABLES and SUFFIXES.get(suffix) in TABLES:
            logger.warning("%s is no table, so %s will be none either.", self._name, job.output)
        elif suffix in _NEVER_WRITTEN:
            logger.warning("%s will have the format %s, despite its name.", job.output, name)
        if isinstance(schema := job.decoding.sampling.json_schema, dict):
            from_json_schema(schema)  # or else every line would fail

        frontend = open_frontend(self._settings, plan)
        frontend.media = job.media
        if name == "openai":
            from halfbyte.batch.openai import OpenAiBatch  # pydantic is slow to import

            return plan, frontend, OpenAiBatch(job, frontend)
        if name == "text" and job.prompting.system is not None and not job.prompting.chat:
            raise BatchError("--system needs the chat template; add --chat.")
        parts = PromptBuilder(frontend, job.prompting), CandidateFinder(frontend, job.decoding)
        if name == "text":
            return plan, frontend, TextLines(*parts, job.with_score, job.verbose, not job.format)
        kind, columns = (TableRows, PromptColumns()) if name in TABLES else (JsonLines, job.columns)
        return plan, frontend, kind(*parts, job.with_score, job.verbose, job.ignore_fields, columns)

    def _protect(self, model_files: list[Path]) -> None:
        """Refuses an output or a log that would destroy one of the model's files."""
        job, folders = self._job, {path.parent for path in model_files}
        beside = [x for folder in folders for kind in _ALSO_THE_MODELS for x in folder.glob(kind)]
        refuse_overwriting(job.output, job.log_file, {str(x): x for x in model_files + beside})

    def _start_engine(self, plan: LoadPlan, frontend: Frontend) -> LocalEngine:
        engine = start_engine(self._settings, plan, self._draft, lambda: vocabularies(frontend))
        self._stack.callback(engine.close)
        frontend.set_capacity(engine.capacity)
        logger.info("Running %s on %s.", plan.name, engine.capacity.device)
        wanted = self._job.decoding.sampling.max_tokens
        if wanted and wanted >= frontend.max_model_len:
            raise BatchError(
                f"Answers of up to {wanted} tokens leave no room for a prompt in a context of "
                f"{frontend.max_model_len}. Lower --max-tokens (max_length)."
            )
        if (beams := self._job.decoding.beam_size) > engine.capacity.max_num_seqs:
            raise BatchError(f"beam_size is {beams}, so give --max-num-seqs {beams} or more.")
        return LocalEngine(engine)


def _stats_of(source: Input) -> RunStats:
    if isinstance(source, TableInput):
        return RunStats(source.total, source.place_of)
    return RunStats(source.total)


def _publish(output: Path, journal: Journal, stats: RunStats, write: Write) -> None:
    """Writes the answers. They replace earlier ones only if no line has failed."""
    if not (stats.failed and has_contents(output)):
        publish(output, journal.in_order(), stats.lines, output, write)
    elif stats.answered:
        publish(spare := unused_name_beside(output), journal.in_order(), stats.lines, output, write)
        logger.error(
            "Some lines failed, so the earlier %s is left alone, and this run's answers are in %s.",
            output,
            spare,
        )
    else:
        logger.error("No line was answered, so the earlier %s is left alone.", output)


def _refuse_if_any(changes: list[str], journal: Journal) -> None:
    if changes:
        raise BatchError(
            f"{journal.path} holds the answers of an unfinished run, and since then "
            f"{'; '.join(changes)}. Undo that to finish it, give another --output, or add "
            "--restart-if-changed to discard its answers."
        )


def _check_unused(subword_model: Path, plan: LoadPlan, *, required: bool) -> None:
    """Refuses a `src_subword_model` that was meant for this model and is not its own."""
    if any(filecmp.cmp(subword_model, own, False) for own in plan.tokenizer.files.values()):
        return
    if required:
        raise BatchError(
            f"src_subword_model is for OpenNMT-py's checkpoints, and {plan.name} has its own "
            "tokenizer. Remove it, or replace that tokenizer with --tokenizer."
        )
    logger.warning("src_subword_model is not used: this model has its own tokenizer.")


def _answer(
    pipeline: Pipeline, keep: Callable[[LineResult], None], stats: RunStats, *, bar: bool
) -> None:
    stats.start_clock()
    with showing_progress(stats, bar=bar) as tick:
        for answers in pipeline.steps():
            for answer in answers:
                keep(answer)
                stats.add(answer)
            tick()
