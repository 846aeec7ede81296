"""Listing, reading and deleting artifacts."""

import asyncio

from cellblock.controller.parts import Parts
from cellblock.controller.table import handles
from cellblock.models import operations as ops
from cellblock.models.artifacts import ArtifactList, ArtifactPage, ArtifactRead, ArtifactRef
from cellblock.models.base import Done, Nothing


@handles(ops.LIST_ARTIFACTS)
async def _list_artifacts(parts: Parts, _: Nothing) -> ArtifactList:
    return ArtifactList(artifacts=await asyncio.to_thread(parts.store.list))


@handles(ops.READ_ARTIFACT)
async def _read_artifact(parts: Parts, request: ArtifactRead) -> ArtifactPage:
    page_bytes = parts.settings_for(request).max_output_bytes
    return await asyncio.to_thread(parts.store.read, request, page_bytes)


@handles(ops.DELETE_ARTIFACT)
async def _delete_artifact(parts: Parts, ref: ArtifactRef) -> Done:
    parts.audit.require("artifact_delete", id=ref.id)
    parts.store.delete(ref.id)
    return Done(text=f"Deleted {ref.id.strip()}.")
