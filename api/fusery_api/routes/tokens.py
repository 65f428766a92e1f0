"""Tokens. An admin who is limited to a project manages that project's alone."""

from apiflask import APIBlueprint

from fusery.documents import Data
from fusery_api.context import gate, token_desk
from fusery_api.schemas import NewToken, TokenList, TokenRequest, TokenRevocation

routes = APIBlueprint("tokens", __name__, url_prefix="/v1/tokens")


@routes.get("")
@routes.output(TokenList)
def list_tokens() -> Data:
    """List tokens, the revoked ones included."""
    return {"tokens": token_desk().listing()}


@routes.post("")
@routes.input(TokenRequest)
@routes.output(NewToken, status_code=201)
def create_token(json_data: TokenRequest) -> Data:
    """Make a token. It is shown in this answer, and never again."""
    made = token_desk().create(json_data.name, json_data.role, json_data.project)
    gate().forget()
    return made


@routes.post("/revoke")
@routes.input(TokenRevocation)
@routes.output(TokenList)
def revoke_token(json_data: TokenRevocation) -> Data:
    """Revoke a token by its id, or all that have a name."""
    revoked = token_desk().revoke(json_data.token)
    gate().forget()
    return {"tokens": revoked}
