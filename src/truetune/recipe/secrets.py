"""Recognising a secret by its name or by its form, and keeping it out of messages."""

import itertools
import pkgutil
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from truetune.errors import BadInput

# detect-secrets knows the tokens of these services. Only its patterns are used, never its checks against a service.
_DETECTORS = (
    *("aws:AWSKeyDetector", "azure_storage_key:AzureStorageKeyDetector", "discord:DiscordBotTokenDetector"),
    *("github_token:GitHubTokenDetector", "gitlab_token:GitLabTokenDetector", "jwt:JwtTokenDetector"),
    *("mailchimp:MailchimpDetector", "npm:NpmDetector", "openai:OpenAIDetector", "private_key:PrivateKeyDetector"),
    *("pypi_token:PypiTokenDetector", "sendgrid:SendGridDetector", "slack:SlackDetector", "stripe:StripeDetector"),
    *("square_oauth:SquareOAuthDetector", "telegram_token:TelegramBotTokenDetector"),
)
_MAY_CONTAIN_TOKEN = re.compile(r"[A-Za-z0-9]{14}|[\w-]{26}|PRIVATE KEY")
# Token prefixes that detect-secrets lacks: Hugging Face, OpenAI, Anthropic, GitHub, NVIDIA, W&B and so on.
_PREFIX = r"hf_|api_org_|sk-|gh[pousr]_|github_pat_|nvapi-|wandb_v1_|gsk_|xai-|r8_|pplx-|tgp_v1_|lsv2_|dckr_pat_"
_MIN_TOKEN_LENGTH = 30  # letters and digits in a row
_FIXED_LENGTH_TOKEN = r"AIza[\w-]{35}|dapi[0-9a-f]{32}"
_TOKEN = re.compile(rf"(?<![A-Za-z0-9])(?:(?:{_PREFIX})[\w-]{{0,100}}?[A-Za-z0-9]{{20}}|{_FIXED_LENGTH_TOKEN})[\w-]*")
# A password in a URL, or a token used as the user name. A container image's `@sha256:` digest is excluded.
_URL_CREDENTIALS = re.compile(
    r"(?<=://)[^/:\s]*:(?!\d+[?#])[^/\s]+(?=@(?!sha256:))|(?:(?<=http://)|(?<=https://))[^/@?#\s]{20,}(?=@)"
)
_PROXY_CREDENTIALS = re.compile(r"[^/@:\s]+:[^/@\s]+@")

_SECRET_WORD = re.compile(r"[A-Z]*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS|SECRET|PRIVATE)KEY)|PAT|PASS")
_AMBIGUOUS_WORDS = {
    *("KEY", "KEYS", "TOKENS", "SECRETS", "AUTH", "AUTHORIZATION", "CREDENTIAL", "CREDENTIALS", "PW", "PWD", "SIG"),
    "COOKIE",
}
# A name that ends in one of these says where a secret is, or what kind it is. Or its value only looks random.
_HARMLESS_SUFFIXES = {
    *("FILE", "PATH", "DIR", "HOME", "SOCK", "URL", "URI", "ENDPOINT", "HOST", "NAME", "USER", "USERNAME", "ID"),
    *("UUID", "ARN", "TYPE", "MODE", "METHOD", "VERSION", "HASH", "SHA", "DIGEST", "CHECKSUM", "COMMIT", "REVISION"),
}
_TITLE_SUFFIXES = {"PROJECT", "GROUP", "ENTITY", "TAGS", "MODEL", "EXPERIMENT"}  # `Llama3p1x8BSftV2` looks random too
_HARMLESS_NAME = re.compile(
    r"(^|_)((BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|SPECIAL|MAX|MIN|PER)_TOKEN"
    r"|(CACHE|SORT|PARTITION|PRIMARY|PUBLIC|RUN|GROUP|OBJECT|S3|COLUMN|GPG)_KEY)$"
)
_HARMLESS_VALUES = {"", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null", "empty", "bearer", "basic"}
_PATH = re.compile(r"(~|\.{1,2}|\$\w+)?/")
_ORDINARY_WORD = re.compile(r"[A-Za-z]{0,15}|\d{1,12}|[A-Za-z]{1,4}\d{1,5}|SIG[A-Z]+\d")
_SETTING_VALUE = re.compile(r"\d{1,3}|<.*>|\*.*|.*[-_./]\*.*")  # a count, a tokenizer's special token or a glob

_SHELL_REFERENCE = re.compile(r"\$\([^()]*\)|`[^`]*`|\$\{[^{}]*\}|\$\w+")
_VALUE = r"""(?=("[^"]{0,500}|'[^']{0,500}|[^\s,;&|"'<>]{0,500}))"""
_ASSIGNMENTS = (
    re.compile(rf"(?<![\w.-])([\w.-]+)={_VALUE}"),  # NAME=value, --name=value and ?name=value
    re.compile(rf"(?<![\w-])(--[\w-]*(?:token|password|secret|key)) +(?!-){_VALUE}"),
    re.compile(rf'"([\w-]+)": *(?="){_VALUE}'),  # in JSON
    re.compile(rf"(?i)\b(authorization|private-token|x-api-key): *(?:(?:bearer|basic|token) +)?{_VALUE}"),
)
_LOGIN = re.compile(r"""\bwandb login(?: +--\S+)* +["']?\w{20}|\bcurl\b.* (?:-u|--user)[ =]["']?[^\s:]*:[^\s"']""")


def is_secret_by_name(name: str, value: str) -> bool:
    """Return whether a variable looks like a secret, judging by its name and its value together."""
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    name = "_".join(re.findall(r"S3|[A-Z]+", snake_case.upper()))
    words = re.sub(r"(API|ACCESS|SECRET|PRIVATE)_KEY", r"\1KEY", name).split("_")
    value = value.strip()
    if words[-1] == "PROXY":
        return bool(_PROXY_CREDENTIALS.match(value))
    if value.lower().strip(":") in _HARMLESS_VALUES or words[-1] in _HARMLESS_SUFFIXES or _HARMLESS_NAME.search(name):
        return False
    if words[-1] not in _TITLE_SUFFIXES and _is_random(value):
        return True
    if _PATH.match(value):
        return False
    if _SETTING_VALUE.fullmatch(value):
        return "PASSW" in words[-1]
    if _SECRET_WORD.fullmatch(words[-1]):
        return True
    if not any(_SECRET_WORD.fullmatch(word) or word in _AMBIGUOUS_WORDS for word in words):
        return False
    is_ordinary = all(_ORDINARY_WORD.fullmatch(word) for word in re.split(r"[-_./:,@ \[\]]", value))
    return not is_ordinary or bool(re.match(_PREFIX, value))


def has_secret(text: str) -> bool:
    """Return whether a text contains a token of a known form, a URL with a password, or an assigned secret."""
    if has_token(text) or any(map(_stands_alone, _TOKEN.finditer(text))):
        return True
    literal = _SHELL_REFERENCE.sub("", text)
    if _LOGIN.search(literal) or secret_assigned_in(text):
        return True
    if not _MAY_CONTAIN_TOKEN.search(text):  # so most recipes never import detect-secrets
        return False
    return any(pattern.search(text) for pattern in _library_patterns())


def has_token(text: str) -> bool:
    """Return whether a text contains a token or a URL with a password.

    Unlike `has_secret`, this matches only forms that no path or model name has by chance.
    """
    if any(map(_is_real_token, _TOKEN.finditer(text))):
        return True
    return bool(_URL_CREDENTIALS.search(_SHELL_REFERENCE.sub("", text)))


def _is_real_token(match: re.Match[str]) -> bool:
    """Return False for a name that only starts like a token, such as `hf_TinyLlamaChatInstructV1`.

    Another example is `lora_r8_` followed by a hash.
    """
    longest = max(re.findall(r"[A-Za-z0-9]+", match[0]), key=len)
    has_both_cases = longest not in (longest.lower(), longest.upper())
    return len(longest) >= _MIN_TOKEN_LENGTH and (has_both_cases or _stands_alone(match))


def _stands_alone(match: re.Match[str]) -> bool:
    """Return whether the match is not part of a path or of a longer name."""
    before = match.string[: match.start()]
    after = match.string[match.end() :]
    return not (re.search(r"(/|\w[_.-])$", before[-2:]) or re.match(r"/|\.\w", after))


def secret_assigned_in(text: str) -> str | None:
    """Return the name to which a shell line, an option or a URL assigns a secret, or None."""
    for pattern in _ASSIGNMENTS:
        for name, value in pattern.findall(text):
            is_computed = re.search("[$`]", value)
            if not is_computed and is_secret_by_name(name, value.strip("'\"")):
                return name
    return None


def hidden(message: str) -> str:
    """Return the message with every recognisable token and URL password replaced by `***`."""
    return _URL_CREDENTIALS.sub("***", _TOKEN.sub("***", message))


def key_without_value(text: object) -> str:
    """Return a key that is safe to show: if it is `NAME=value`, `NAME:value` or `NAME value`, drop the value."""
    key = re.split(r"[=:]", str(text), maxsplit=1)[0]
    if re.search(r"(^|\.)([A-Z0-9_]+|env\w*\.\w+)\s", key):
        key = key.split()[0]
    return hidden(key) if key == str(text) else f"{hidden(key)}..."


@contextmanager
def kept_out_of_errors() -> Iterator[None]:
    """Hide tokens in any BadInput raised in the block, which may quote a token given in the wrong place."""
    try:
        yield
    except BadInput as error:
        raise BadInput(hidden(str(error))) from None


def _is_random(value: str) -> bool:
    """Return whether the value looks like one long random base64 string.

    A hexadecimal hash does not, since it has no capitals. Nor does a name, which has long runs of one case.
    """
    if not re.fullmatch(r"[A-Za-z0-9+/_-]{24,}={0,2}", value):
        return False
    longest = max(re.findall(r"[A-Za-z0-9]*", value), key=len)
    classes = [_character_class(character) for character in longest]
    changes = sum(first != second for first, second in itertools.pairwise(classes))
    is_folder = value.startswith("/") and value.count("/") > 1
    is_made_of_words = 2 * sum(map(len, re.findall(r"[A-Z][a-z]{3,}", longest))) > len(longest)
    if is_folder or is_made_of_words:
        return False
    return len(longest) >= 20 and len(set(classes)) == 3 and changes >= 0.42 * len(longest)


def _character_class(character: str) -> str:
    if character.isdigit():
        return "digit"
    return "upper" if character.isupper() else "lower"


@cache
def _library_patterns() -> list[re.Pattern[str]]:
    """Return the regular expressions of the detect-secrets detectors."""
    detectors = [pkgutil.resolve_name(f"detect_secrets.plugins.{name}") for name in _DETECTORS]
    return [pattern for detector in detectors for pattern in detector.denylist]
