"""Show or clear the compile cache."""

import argparse

from lockstep.backends.cache import Cache
from lockstep.bench import environments
from lockstep.cli.arguments import print_json
from lockstep.settings import Settings

OPTIONS = ("cache_dir",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    cache = Cache(settings.cache_dir, settings.cache_megabytes)
    before, _ = cache.usage()
    clearing = arguments.action == "clear"
    if clearing:
        cache.clear()
        for name in (environments.FOLDER, environments.RELEASES):
            environments.trim(settings.cache_dir / name, kept=0)
    programs, size = cache.usage()
    if arguments.json:
        facts = {"path": str(cache.root), "programs": programs, "bytes": size, "limit": cache.limit}
        print_json(**facts)
    elif clearing:
        print(f"Removed {before} compiled programs from {cache.root}")
    else:
        print(
            f"{cache.root}: {programs} programs, {size / 2**20:.1f} of {cache.limit / 2**20:g} MiB"
        )
    return 0
