"""Addresses without their passwords and signatures, for all that is printed or stored."""

import hashlib
import re

MASK = "***"
HARMLESS = re.compile(
    r"(?i)id|dl|raw|download|export|format|file(name)?|name|path|ref|rev(ision)?|version(id)?|split"
)
"""Parts of a query that say which file is meant. The values of all others are hidden."""
SIGNING = re.compile(
    r"(?i).*(sig|token|key|auth|secret|pass|cred|expire|policy|hmac|hash|jwt|nonce).*|x-(amz|goog|oss)-.*"
    r"|googleaccessid|s(v|s|e|t|p|r|i|rt|pr|ip|dd|es|k[a-z]+)|temp_url_.*|exp|md5"
)
"""Those that change when a link is signed anew."""
_PASSWORD = re.compile(
    r"""(?ix)
    ( \w://[^\n/:]*:                    # The user's name may hold an @ or a space,
    | (?:ftps?|ssh|smb)://[^\s:]*: )    # and a slash where a login is the rule.
    (?! \d*[/?] | \d*[:,.;)'"]*\s )     # This is a port, or the end of the address.
    (?: [^\s?]*@ | [^\n@]*@(?:[^\s/@]*@)* )"""
)
_TOKEN_AS_USER = re.compile(r"(https?://)[^\s/:]+@")
# `urlsplit` takes a password for a port if it holds one of /?#, and its error quotes that.
_PASSWORD_AS_PORT = re.compile(r"(?<=Port could not be cast to integer value as ).*")
_QUERY = re.compile(
    r"""(?x)
    ( (?: (?i:https?):// | url:\ / ) [^\s?]*\?      # `requests` names an address by its path alone.
    | \w(?<!file)://[^\s?]*\?(?=[A-Za-z][\w.-]*=) ) # Off the web, any other ? is a glob's.
    ( [^\s"'<>]*[^\s"'<>.,:;)] )"""
)


def _part(part: str) -> str:
    name, equals, value = part.partition("=")
    if not equals:  # A long one is a signature with no name.
        return MASK if len(part) >= 16 else part
    if HARMLESS.fullmatch(name) or value.startswith(MASK):
        return part
    if SIGNING.fullmatch(name):
        return f"{name}={MASK}"
    # A few digits of a hash tell two unknown values apart, as they may name two files.
    mark = hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]
    return f"{name}={MASK}{mark}"


def redact(text: str) -> str:
    """Any text, with the secrets of the addresses in it masked."""
    text = _TOKEN_AS_USER.sub(rf"\1{MASK}@", _PASSWORD.sub(rf"\1{MASK}@", text))
    text = _PASSWORD_AS_PORT.sub(MASK, text)
    return _QUERY.sub(lambda match: match[1] + "&".join(map(_part, match[2].split("&"))), text)


def is_masked(address: str) -> bool:
    return "://" in address and any(x in address for x in (f"{MASK}@", f"={MASK}", f"?{MASK}"))


def is_http(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def identity(address: str) -> str:
    """The same for all signatures of a link, and for its masked form."""
    start, mark, query = redact(address).partition("?")
    kept = "&".join(part for part in query.split("&") if not part.endswith(MASK))
    return start + (mark + kept if kept or not query else "")
