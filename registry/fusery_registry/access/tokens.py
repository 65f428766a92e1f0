"""Bearer tokens. Only the digest of a token is stored, and it is also the record's key."""

import os
import secrets
import time
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import cast

from fusery.documents import digest
from fusery.errors import ArgumentError, NotFoundError
from fusery.formats.names import checked_project
from fusery.service import answers, calls
from fusery.service.protocol import ROLES, Handler
from fusery_registry import keyring
from fusery_registry.access.actor import Actor
from fusery_registry.audit import Audit
from fusery_registry.settings import Settings
from fusery_registry.stores import Store, open_store, records

_PREFIX = "fy_"  # lets a scanner find a token that has leaked
_LONGEST_NAME = 64


@dataclass(frozen=True)
class Token:
    id: str
    name: str
    role: str
    project: str | None = None
    created: float = field(default_factory=time.time)
    revoked: float | None = None

    @property
    def actor(self) -> Actor:
        return self.actor_at("")

    def actor_at(self, client: str) -> Actor:
        """A project's admin chooses its names, and must not be able to pass for anyone else."""
        name = f"{self.project}/{self.name}" if self.project else self.name
        return Actor(name, self.project, client)

    def report(self) -> answers.TokenReport:
        return cast(answers.TokenReport, vars(self))

    def has(self, role: str) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


class Tokens:
    def __init__(self, store: Store) -> None:
        self.store = store

    def exist(self) -> bool:
        """Revoked and damaged ones count, so that losing the last token never opens a service."""
        return any(self.store.list("tokens"))

    def find(self, secret: str) -> Token | None:
        token = _read(self.store, _key(secret))
        return token if token and token.revoked is None else None


class TokenService(Handler):
    """Tokens, as one actor may see and change them."""

    def __init__(self, store: Store, audit: Audit | None, actor: Actor) -> None:
        self.store, self.audit, self.actor = store, audit, actor

    def create_token(self, call: calls.CreateToken) -> answers.NewToken:
        """No secret is kept, so a repeat gives the same token a new one in place of the lost."""
        name, role, project = call.name, call.role, call.project
        self.actor.check(project)
        _check(name, role, project)
        secret, request = (
            _PREFIX + secrets.token_urlsafe(32),
            call.request_id or secrets.token_hex(),
        )
        token_id = records.digest_of(self.actor.name, request, name, role, project)[:12]
        identity = token_id, name, role, project
        lost = {k: t for k, t in self._visible().items() if astuple(t)[:4] == identity}
        token = next(iter(lost.values()), Token(*identity))
        if not lost:
            self._log(token)  # first, so that no token works without its entry
        self._write(_key(secret), token)
        self.store.each(self.store.delete, lost)
        return {**token.report(), "token": secret}

    def list_tokens(self, call: calls.ListTokens) -> answers.TokenList:
        tokens = sorted(self._visible().values(), key=lambda token: token.created)
        return {"tokens": [token.report() for token in tokens]}

    def revoke_token(self, call: calls.RevokeToken) -> answers.TokenList:
        """Revoke the token of this id, or all of this name, which may be PROJECT/NAME."""
        tokens, wanted = self._visible(), call.token
        found = {k: t for k, t in tokens.items() if wanted in (t.id, t.actor.name)}
        found = found or {k: t for k, t in tokens.items() if wanted == t.name}
        if not found:
            raise NotFoundError(f"there is no token {wanted!r:.70}", hint="see `fusery token list`")
        if len(holders := sorted({token.actor.name for token in found.values()})) > 1:
            raise ArgumentError(
                f"several projects have a token '{wanted}'", hint=f"say {' or '.join(holders)}"
            )
        for key, token in found.items():
            if token.revoked is None:
                found[key] = replace(token, revoked=time.time())
                self._write(key, found[key])  # first, so that a log that fails cannot prevent it
                self._log(found[key])
        return {"tokens": [token.report() for token in found.values()]}

    def _visible(self) -> dict[str, Token]:
        keys = [item.key for item in self.store.list("tokens")]
        tokens = dict(zip(keys, self.store.each(partial(_read, self.store), keys)))
        return {k: token for k, token in tokens.items() if token and self.actor.sees(token.project)}

    def _log(self, token: Token) -> None:
        if self.audit:
            fields = {"token": vars(token), "project": token.project}
            self.audit.record("token", self.actor.name, fields)

    def _write(self, key: str, token: Token) -> None:
        self.store.put(key, records.encode("token", vars(token)))


def open_tokens(data: Path | None) -> TokenService:
    """For `fusery token` on a service's own machine. Whoever can write the store is its admin.

    Without the service's signing key nothing is logged: an entry under another would not verify.
    """
    store = open_store(Settings.from_environment(data).store)
    has_key = os.environ.get(keyring.SETTING) or store.stat(keyring.SECRETS)
    audit = Audit(store, keyring.Keyring(store)) if has_key else None
    return TokenService(store, audit, Actor("operator"))


def _read(store: Store, key: str) -> Token | None:
    fields = records.read(store, key, "token")
    return Token(**fields) if fields else None


def _key(secret: str) -> str:
    return f"tokens/{digest(secret.encode(errors='replace'))}"


def _check(name: str, role: str, project: str | None) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME) or "/" in name:
        raise ArgumentError(
            f"{name!r:.80} is not a name for a token",
            hint=f"say who will hold it, in up to {_LONGEST_NAME} printable characters, none a /",
        )
    if role not in ROLES:
        raise ArgumentError(f"there is no role {role!r:.40}", hint=f"use {', '.join(ROLES)}")
    if project is not None:
        checked_project(project)
