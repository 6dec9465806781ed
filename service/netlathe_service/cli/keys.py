"""`netlathe keys`: on the server's machine, or remotely with an admin key."""

import json
from typing import Annotated

import typer

from netlathe_service.cli.connection import open_client
from netlathe_service.cli.options import Json, Server

app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True)


@app.command("create")
def create_key(
    owner: Annotated[str, typer.Argument(help="The owner whose jobs and uploads it can access.")],
    admin: Annotated[
        bool, typer.Option("--admin", help="Access all jobs, and manage keys.")
    ] = False,
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Create a key and print it. It cannot be shown again."""
    with open_client(server) as client:
        key = client.create_key(owner.lower(), admin)
    print(key.model_dump_json(indent=2) if as_json else key.key)


@app.command("list")
def list_keys(server: Server = None, as_json: Json = False) -> None:
    """List the keys' IDs and owners."""
    from netlathe_service.cli.display import print_table

    with open_client(server) as client:
        keys = client.keys()
    if as_json:
        print(json.dumps([key.model_dump(mode="json") for key in keys], indent=2))
        return
    rows = [
        (
            key.id,
            key.owner,
            "admin" if key.admin else "user",
            f"{key.created_at:%Y-%m-%d}",
            f"{key.revoked_at:%Y-%m-%d}" if key.revoked_at else "",
        )
        for key in keys
    ]
    print_table(("id", "owner", "role", "created", "revoked"), rows)


@app.command("revoke")
def revoke_key(key_id: Annotated[str, typer.Argument(metavar="ID")], server: Server = None) -> None:
    """Revoke a key immediately. Its owner's jobs are kept."""
    with open_client(server) as client:
        client.revoke_key(key_id)
    print(f"{key_id} revoked")
