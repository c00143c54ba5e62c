"""`--quick`: one case of every second test function of each file, without those marked `slow`."""

import pytest


class Quick:
    # Before -k and -m, so that they narrow the tier and do not shift it.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        files = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                files.setdefault(item.path, {}).setdefault(item.originalname, item)
        kept = {item for firsts in files.values() for item in list(firsts.values())[::2]}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
