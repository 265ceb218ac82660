import random
import re
from pathlib import Path

import pytest

from domainbed_drm.core.store.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_is_read_however_it_was_saved(encoding):
    chance = random.Random(0)
    letters = "ab1 €ÅÄÖéß±’" + ("" if encoding == "cp1252" else "→猫я🐈")
    for rows in [1, 2, 3, 30] * 10:
        label = "".join(chance.choices(letters, k=chance.randint(1, 4)))
        text = "path,label,domain\n" + "".join(f"{row}.png,{label},a\n" for row in range(rows))
        Path("file").write_bytes(text.encode(encoding))
        is_ambiguous = encoding == "cp1252" and re.search("[ÅÄÖß][€±’]", label)  # these bytes are UTF-8 too
        assert is_ambiguous or read_text(Path("file"), "manifest", 1) == text
