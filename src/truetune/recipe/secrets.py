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
_MAY_HOLD_A_TOKEN = re.compile(r"[A-Za-z0-9]{14}|[\w-]{26}|PRIVATE KEY")
# It lacks those of the hubs, trackers and model APIs: Hugging Face, OpenAI, Anthropic, GitHub, NVIDIA, W&B and so on.
_PREFIX = r"hf_|api_org_|sk-|gh[pousr]_|github_pat_|nvapi-|wandb_v1_|gsk_|xai-|r8_|pplx-|tgp_v1_|lsv2_|dckr_pat_"
_SHORTEST_TOKEN = 30  # letters and digits in a row
_OF_ONE_LENGTH = r"AIza[\w-]{35}|dapi[0-9a-f]{32}"
_TOKEN = re.compile(rf"(?<![A-Za-z0-9])(?:(?:{_PREFIX})[\w-]{{0,100}}?[A-Za-z0-9]{{20}}|{_OF_ONE_LENGTH})[\w-]*")
# A password in a URL, or a token in the place of a user's name. An image's digest follows an @ too.
_IN_A_URL = re.compile(
    r"(?<=://)[^/:\s]*:(?!\d+[?#])[^/\s]+(?=@(?!sha256:))|(?:(?<=http://)|(?<=https://))[^/@?#\s]{20,}(?=@)"
)
_IN_A_PROXY = re.compile(r"[^/@:\s]+:[^/@\s]+@")

_SECRET_WORD = re.compile(r"[A-Z]*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(API|ACCESS|SECRET|PRIVATE)KEY)|PAT|PASS")
_DOUBTFUL_WORDS = {
    *("KEY", "KEYS", "TOKENS", "SECRETS", "AUTH", "AUTHORIZATION", "CREDENTIAL", "CREDENTIALS", "PW", "PWD", "SIG"),
    "COOKIE",
}
# A name that ends in one of these says where a secret is, or what kind it is. Or it names a thing that looks random.
_ABOUT_A_THING = {
    *("FILE", "PATH", "DIR", "HOME", "SOCK", "URL", "URI", "ENDPOINT", "HOST", "NAME", "USER", "USERNAME", "ID"),
    *("UUID", "ARN", "TYPE", "MODE", "METHOD", "VERSION", "HASH", "SHA", "DIGEST", "CHECKSUM", "COMMIT", "REVISION"),
}
_OF_A_TITLE = {"PROJECT", "GROUP", "ENTITY", "TAGS", "MODEL", "EXPERIMENT"}  # `Llama3p1x8BSftV2` looks random too
_OF_OTHER_THINGS = re.compile(
    r"(^|_)((BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|SPECIAL|MAX|MIN|PER)_TOKEN"
    r"|(CACHE|SORT|PARTITION|PRIMARY|PUBLIC|RUN|GROUP|OBJECT|S3|COLUMN|GPG)_KEY)$"
)
_NO_SECRET = {"", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null", "empty", "bearer", "basic"}
_PATH = re.compile(r"(~|\.{1,2}|\$\w+)?/")
_PLAIN_WORD = re.compile(r"[A-Za-z]{0,15}|\d{1,12}|[A-Za-z]{1,4}\d{1,5}|SIG[A-Z]+\d")
_A_SETTING = re.compile(r"\d{1,3}|<.*>|\*.*|.*[-_./]\*.*")  # a count, a tokenizer's special token or a glob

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
    """Tell whether the name is that of a secret, or leaves room for one and has a value to match."""
    name = "_".join(re.findall(r"S3|[A-Z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()))
    words = re.sub(r"(API|ACCESS|SECRET|PRIVATE)_KEY", r"\1KEY", name).split("_")
    value = value.strip()
    if words[-1] == "PROXY":
        return bool(_IN_A_PROXY.match(value))
    if value.lower().strip(":") in _NO_SECRET or words[-1] in _ABOUT_A_THING or _OF_OTHER_THINGS.search(name):
        return False
    if words[-1] not in _OF_A_TITLE and _is_random(value):
        return True
    if _PATH.match(value):
        return False
    if _A_SETTING.fullmatch(value):
        return "PASSW" in words[-1]
    if _SECRET_WORD.fullmatch(words[-1]):
        return True
    if not any(_SECRET_WORD.fullmatch(word) or word in _DOUBTFUL_WORDS for word in words):
        return False
    is_plain = all(_PLAIN_WORD.fullmatch(word) for word in re.split(r"[-_./:,@ \[\]]", value))
    return not is_plain or bool(re.match(_PREFIX, value))


def has_secret(text: str) -> bool:
    """Tell whether a text has a token of a known form, a URL with a password, or an assignment of a secret."""
    if has_token(text) or any(map(_stands_alone, _TOKEN.finditer(text))):
        return True
    literal = _SHELL_REFERENCE.sub("", text)
    if _LOGIN.search(literal) or secret_assigned_in(text):
        return True
    if not _MAY_HOLD_A_TOKEN.search(text):  # most recipes are read without the library's import
        return False
    return any(pattern.search(text) for pattern in _library_patterns())


def has_token(text: str) -> bool:
    """Tell whether a text has one of the few forms that no path or name of a model has by chance."""
    return any(map(_is_no_name, _TOKEN.finditer(text))) or bool(_IN_A_URL.search(_SHELL_REFERENCE.sub("", text)))


def _is_no_name(match: re.Match[str]) -> bool:
    """Tell a token from a name that begins like one, such as `hf_TinyLlamaChatInstructV1` or `lora_r8_` and a hash."""
    longest = max(re.findall(r"[A-Za-z0-9]+", match[0]), key=len)
    has_both_cases = longest not in (longest.lower(), longest.upper())
    return len(longest) >= _SHORTEST_TOKEN and (has_both_cases or _stands_alone(match))


def _stands_alone(match: re.Match[str]) -> bool:
    """Tell whether the match is no part of a path or of a longer name."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    return not (re.search(r"(/|\w[_.-])$", before[-2:]) or re.match(r"/|\.\w", after))


def secret_assigned_in(text: str) -> str | None:
    """Return the name to which a shell line, an option or a URL gives a secret."""
    for pattern in _ASSIGNMENTS:
        for name, value in pattern.findall(text):
            is_computed = re.search("[$`]", value)
            if not is_computed and is_secret_by_name(name, value.strip("'\"")):
                return name
    return None


def hidden(message: str) -> str:
    """Return the message without any token or password that its form gives away."""
    return _IN_A_URL.sub("***", _TOKEN.sub("***", message))


def only_the_key(text: object) -> str:
    """Cut off the value of a key that was written as `NAME=value`, `NAME:value` or `NAME value`."""
    key = re.split(r"[=:]", str(text), maxsplit=1)[0]
    if re.search(r"(^|\.)([A-Z0-9_]+|env\w*\.\w+)\s", key):
        key = key.split()[0]
    return hidden(key) if key == str(text) else f"{hidden(key)}..."


@contextmanager
def kept_out_of_errors() -> Iterator[None]:
    """Hide a token that has ended up in the wrong place, and that a refusal would quote."""
    try:
        yield
    except BadInput as error:
        raise BadInput(hidden(str(error))) from None


def _is_random(value: str) -> bool:
    """Tell whether the value is one long word of base64. A hash in hex has no capitals, and a name has long runs."""
    if not re.fullmatch(r"[A-Za-z0-9+/_-]{24,}={0,2}", value):
        return False
    longest = max(re.findall(r"[A-Za-z0-9]*", value), key=len)
    kinds = ["digit" if letter.isdigit() else "upper" if letter.isupper() else "lower" for letter in longest]
    changes = sum(first != second for first, second in itertools.pairwise(kinds))
    is_folder = value.startswith("/") and value.count("/") > 1
    is_made_of_words = 2 * sum(map(len, re.findall(r"[A-Z][a-z]{3,}", longest))) > len(longest)
    if is_folder or is_made_of_words:
        return False
    return len(longest) >= 20 and len(set(kinds)) == 3 and changes >= 0.42 * len(longest)


@cache
def _library_patterns() -> list[re.Pattern[str]]:
    detectors = [pkgutil.resolve_name(f"detect_secrets.plugins.{name}") for name in _DETECTORS]
    return [pattern for detector in detectors for pattern in detector.denylist]
