"""The errors a user can meet. Each message is one sentence of cause and one of remedy."""


class HalfbyteError(Exception):
    """An error that the command line prints without a traceback."""


class CheckpointError(HalfbyteError):
    """The model cannot be found, read or run as it is."""


class RequestError(HalfbyteError, ValueError):
    """One request cannot be served; the model and other requests are unaffected."""


class FieldError(RequestError):
    """A request is refused because of the field called `param`."""

    def __init__(self, param: str, complaint: str) -> None:
        super().__init__(f"{param} {complaint}")
        self.param = param


class ContextLengthError(RequestError):
    """A prompt does not fit. LiteLLM and LangChain know this error by its words, and fall back."""

    def __init__(self, tokens: int | str, limit: int, remedy: str = "shorten it") -> None:
        super().__init__(
            f"The prompt is too long: it has {tokens} tokens, but this model's maximum context "
            f"length is {limit} tokens; {remedy}."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return BaseException.__new__, (type(self), *self.args)


class SettingError(HalfbyteError, ValueError):
    """An option or environment variable has a value that cannot work."""


class EngineError(HalfbyteError, RuntimeError):
    """The computation itself failed, for one request or for all."""


def naming_prompt(error: Exception, index: int, count: int) -> Exception:
    """Makes an error say which of several prompts it is about, and returns it."""
    if count > 1 and isinstance(error, HalfbyteError):
        error.args = (f"prompts[{index}]: {error}",)
    return error
