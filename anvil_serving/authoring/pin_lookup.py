"""What the name of an image stands for now."""

from contextlib import suppress

from anvil_serving.errors import Failure
from anvil_serving.home import Home
from anvil_serving.runtimes.docker.container import variables
from anvil_serving.runtimes.docker.daemon import SLOW, Daemon, Json, Unreachable
from anvil_serving.runtimes.docker.images import Image, Images
from anvil_serving.runtimes.docker.reference import Reference
from anvil_serving.runtimes.docker.registry import NoRoute, Registry, this_platform
from anvil_serving.values import Value

_SOURCE_LABELS = ("org.opencontainers.image.source", "org.label-schema.vcs-url")


class Identity(Value):
    """What is not known is None."""

    digest: str
    """What is pinned: the index where there is one, else the manifest, or the id of a local build."""
    local: bool = False
    index: str | None = None
    manifest: str | None = None
    platform: str | None = None
    size: int | None = None
    created: str | None = None
    cuda: str | None = None
    source: str | None = None
    source_revision: str | None = None


def in_registry(daemon: Daemon, reference: Reference, platform: str | None) -> Identity:
    registry = Registry(reference, daemon)
    try:
        manifest = registry.manifest(platform)
        configuration = registry.configuration(manifest)
    except NoRoute as no_route:
        with suppress(Failure):
            return _through_daemon(daemon, reference)
        raise no_route
    built_for = f"{configuration.get('os')}/{configuration.get('architecture')}"
    return Identity(
        digest=manifest.index or manifest.digest,
        index=manifest.index,
        manifest=manifest.digest,
        platform=platform or this_platform() if manifest.index else built_for,
        size=manifest.size,
        **_provenance(configuration.get("config") or {}, configuration.get("created")),
    )


def local_build(daemon: Daemon, reference: Reference) -> Identity | None:
    """The image of this name on the host, if it never came from that name's registry. `docker run` would take it."""
    image = on_host(daemon, reference.unpinned)
    if image is None:
        return None
    origins = (Reference.parse(digest) for digest in image.digests if not digest.startswith("<none>"))
    if any((origin.registry, origin.path) == (reference.registry, reference.path) for origin in origins):
        return None
    return Identity(digest=image.id, local=True, **_provenance(image.config, image.created))


def on_host(daemon: Daemon, name: str) -> Image | None:
    with suppress(Unreachable):  # Pinning needs no Docker.
        return Images(daemon, Home.locate()).named(name)
    return None


def _through_daemon(daemon: Daemon, reference: Reference) -> Identity:
    """The daemon may have a proxy that we lack. It tells only the digest."""
    name = f"{reference.name}@{reference.digest}" if reference.digest else reference.unpinned
    found = daemon.call(f"look up {name}", lambda api: api.inspect_distribution(name), SLOW)["Descriptor"]
    kind = "index" if found["mediaType"].endswith(("index.v1+json", "list.v2+json")) else "manifest"
    return Identity(digest=found["digest"], **{kind: found["digest"]})


def _provenance(config: Json, created: str | None) -> Json:
    labels = config.get("Labels") or {}
    return {
        "created": created,
        "cuda": variables(config).get("CUDA_VERSION") or labels.get("com.nvidia.cuda.version"),
        "source": next(filter(None, map(labels.get, _SOURCE_LABELS)), None),
        "source_revision": labels.get("org.opencontainers.image.revision"),
    }
