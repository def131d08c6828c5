"""Every error and warning that constrain raises. Messages are short and name the cause and the place."""


class ConstrainError(Exception):
    """The base of every error of ours."""


class UsageError(ConstrainError, ValueError):
    """An argument has a wrong type or value, or a call makes no sense where it was made."""


class CaptureError(ConstrainError, KeyError):
    """No capture has this name."""

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return Exception.__str__(self)


class GrammarError(ConstrainError, ValueError):
    """An option list, regex or grammar is malformed, or asks for something that cannot be enforced."""


class SchemaError(GrammarError):
    """A JSON Schema is malformed, or asks for something that cannot be enforced."""


class UnsatisfiableError(GrammarError):
    """No text satisfies the constraint."""


class UnsatisfiableSchemaError(SchemaError, UnsatisfiableError):
    """No JSON value satisfies the schema."""


class MatchError(ConstrainError, ValueError):
    """A text does not satisfy a constraint."""


class LimitError(ConstrainError):
    """The input is past one of `constrain.limits`."""


class BudgetError(ConstrainError):
    """No valid text fits in `max_tokens`."""


class VocabularyError(ConstrainError, ValueError):
    """A tokenizer cannot be read, or its tokens cannot spell what is asked for."""


class ModelError(ConstrainError):
    """A model cannot be loaded or run."""


class NumericsError(ModelError):
    """The model gave logits that nothing can be chosen from, such as NaN."""


class ContextOverflowError(ModelError):
    """The text is longer than the model's context."""


class ExactnessError(ModelError):
    """The model cannot be made exact."""


class ChatTemplateError(ConstrainError):
    """The tokenizer has no chat template, or its template refuses the conversation."""


class ToolError(ConstrainError):
    """A tool cannot be described, or failed when called."""


class StateError(ConstrainError):
    """A saved state is damaged, or belongs to another model, tokenizer or precision."""


class CaseError(ConstrainError, ValueError):
    """A file of audit cases is malformed or ambiguous."""


class ReportError(ConstrainError, ValueError):
    """A report or baseline is damaged, or does not fit this run."""


class MissingDependencyError(ConstrainError, ImportError):
    """An optional package is not installed."""


class ConstrainWarning(UserWarning):
    """The base of every warning of ours."""
