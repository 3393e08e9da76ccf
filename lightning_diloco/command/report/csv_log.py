"""Reads a CSVLogger's metrics.csv, also after a spreadsheet has saved it again."""

import codecs
import csv
import io
import math
import re
from collections import defaultdict
from contextlib import suppress

from lightning_diloco.command.report.run_log import Metrics, Series

_DELIMITERS = ",;\t"
# What spreadsheets write for a NaN or an infinity.
_ERROR_VALUE = re.compile(r"#[^\d]*|#DIV/0!|Err:\d+")


def read_csv(data: bytes, url: str) -> Metrics:
    text = re.sub(r'\A\s*("?sep=.*\n)?', "", _decode(data, url), flags=re.IGNORECASE)
    if not text.strip():
        return {}
    header = re.split(r"[\r\n]", text, maxsplit=1)[0]
    delimiter = max(_DELIMITERS, key=header.count)
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = [name.strip().lower() for name in next(rows)]
        step_column = _step_column(names)
        steps, values = defaultdict(list), defaultdict(list)
        for row in rows:
            cells = [(column, cell) for column, cell in enumerate(row) if cell.strip()]
            if not cells:
                continue
            if len(row) != len(names):
                raise ValueError(f"it has {len(row)} cells, and the header {len(names)}")
            step = _number(row[step_column], delimiter)
            # "1.000" is a thousand in some languages.
            if not step.is_integer() or re.search(r"[.,]\d{3}\s*$", row[step_column]):
                raise ValueError(f"its step is {row[step_column][:40]!r}, which is no plain whole number")
            for column, cell in cells:
                steps[column].append(step)
                values[column].append(_number(cell, delimiter))
    except (csv.Error, ValueError) as error:
        raise ValueError(f"Line {rows.line_num} of {url} can't be read: {error}. Use the logger's own file.") from None
    return {names[column]: Series.of(steps[column], values[column]) for column in steps if column != step_column}


def _decode(data: bytes, url: str) -> str:
    if data.startswith(b"PK\3\4"):
        raise ValueError(f"{url} is a workbook or an archive. Save it as CSV.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    with suppress(UnicodeDecodeError):
        return data.decode("utf-8-sig")
    return data.decode("cp1252", errors="replace")


def _step_column(names: list[str]) -> int:
    found = [column for column, name in enumerate(names) if name == "step"]
    if len(found) != 1:
        raise ValueError(f'it must name one column "step", and names {len(found)}')
    return found[0]


def _number(cell: str, delimiter: str) -> float:
    try:
        # Where the comma is not the delimiter, it may be the decimal sign.
        return float(cell if delimiter == "," else cell.replace(",", "."))
    except ValueError:
        if _ERROR_VALUE.fullmatch(cell.strip()):
            return math.nan
        raise ValueError(f"{cell[:40]!r} is no plain number") from None
