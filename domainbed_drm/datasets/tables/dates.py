"""From a column of dates or durations to days, and from dates or numbers to periods."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from domainbed_drm.core.errors import InputError
from domainbed_drm.datasets.names import plain_text
from domainbed_drm.datasets.tables.cells import NO_NUMBER, distinct, without_gaps

_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MONTH_NAMES = "january february march april may june july august september october november december"
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)\b")
_WEEKDAY = r"(?i:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_DATE = re.compile(
    rf"({_WEEKDAY})?(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d\.\d\d\.\d\d"
    rf"|(\d\d?\.?|\d{{4}})[- ]?{_MONTH}[- ]?\d\d(\d\d)?|{_MONTH} \d\d?,? \d{{4}})(,?[T ]\d\d?:\d\d.*)?"
    rf"|{_WEEKDAY}{_MONTH} +\d\d? \d\d:\d\d.* \d{{4}}|\d{{8}}T\d{{6}}Z?"
)
_YEAR = r"(19|20)\d\d"
_MONTH_ALONE = "(?i:{})".format("|".join(f"{name}|{name[:3]}" for name in _MONTH_NAMES.split()))  # not Market 2019
# A month, a quarter or a week.
_SPAN = re.compile(
    rf"{_YEAR}([-/](0[1-9]|1[0-2])|-?Q[1-4]|-W\d\d)|((0?[1-9]|1[0-2])/|{_MONTH_ALONE}[- ]){_YEAR}|{_MONTH_ALONE}-\d\d"
)
_QUARTER = re.compile(r"(\d{4})-?Q([1-4])")
_DURATION = re.compile(r"(-?\d+ days?,? \+?)?\d+:\d\d:\d\d(\.\d+)?")
_ZONE = re.compile(r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) ?(Z|UTC|[A-Z]{2,3}T|[+-]\d\d:?\d\d)(?=( \d{4})?$)")
_DAY = pd.Timedelta(days=1)


def are_times(column: pd.Series, gaps: Collection[str] = (), *, or_spans: bool = True) -> bool:
    """Whether it holds dates, durations or spans such as months, but for a stray word at most."""
    if column.dtype.kind in "mM":
        return True
    codes, texts = _texts(column.iloc[:: max(1, len(column) // 1000)], gaps)
    patterns = [_DATE, _DURATION, *[_SPAN] * or_spans]
    is_time = np.array([any(pattern.fullmatch(text) for pattern in patterns) for text in texts])[codes]
    return bool(is_time.sum() > 0.9 * np.array(list(map(bool, texts)))[codes].sum())


def as_days(
    column: pd.Series, gaps: Collection[str] = (), day_first: bool | None = None
) -> tuple[np.ndarray, bool | None]:
    """Since 1970, by the local clock. And whether days stand before months, if that is given or shows."""
    if column.dtype.kind in "mM":
        spans = column if column.dtype.kind == "m" else column.dt.tz_localize(None) - pd.Timestamp("1970")
        return (spans / _DAY).to_numpy(float, na_value=np.nan), day_first
    codes, texts = _texts(column, gaps)
    if _DURATION.fullmatch(max(texts)):
        days = pd.to_timedelta(pd.Series(texts), errors="coerce") / _DAY
    else:
        day_first = _is_day_first(column.name, texts) if day_first is None else day_first
        local = pd.Series([_ZONE.sub(r"\1", _year_first(text, day_first)) for text in texts])
        dates = pd.to_datetime(local, format="mixed", errors="coerce", utc=True).dt.tz_localize(None)
        has_year = local.str.contains(rf"\d{{4}}|\d.*{_MONTH}.*\d")  # Jan-19 may be a day or a month
        days = (dates.where(has_year) - pd.Timestamp("1970")) / _DAY
    values = days.to_numpy(float, na_value=np.nan)
    if (is_faulty := (np.isnan(values) & np.array(list(map(bool, texts))))[codes]).any():
        place = is_faulty.argmax()
        raise InputError(
            f"the column {column.name!r} holds dates, but row {column.index[place]} has {texts[codes[place]]!r}. "
            "Write it as 2024-12-31, or list it in the dataset option missing, or the column in categorical"
        )
    return values[codes], day_first


def as_periods(values: np.ndarray, periods: str, *, are_days: bool) -> pd.Categorical:
    """In the order of time. A number of periods gives each about as many rows, and never parts equal values."""
    if not periods.isdigit():
        spans = _moments(values).astype("datetime64[Y]" if periods == "year" else "datetime64[M]")
        found, codes = np.unique(spans, return_inverse=True)
        return pd.Categorical.from_codes(codes, pd.Index(map(str, found), dtype=object))
    found, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    parts = ((counts.cumsum() - counts / 2) * int(periods) // len(values)).astype(int)
    if len(set(parts)) < int(periods):
        raise InputError(f"the domain column has too few different values for {periods} periods; ask for fewer")
    names = []
    for part in range(int(periods)):
        ends = found[parts == part][[0, -1]]
        texts = np.datetime_as_string(_moments(ends), "auto") if are_days else map(plain_text, ends.tolist())
        names.append(" to ".join(dict.fromkeys(map(str, texts))))
    return pd.Categorical.from_codes(parts[places], pd.Index(names, dtype=object))


def _moments(days: np.ndarray) -> np.ndarray:
    return (days * 86_400_000).round().astype(np.int64).astype("datetime64[ms]")


def _texts(column: pd.Series, gaps: Collection[str]) -> tuple[np.ndarray, list[str]]:
    codes, texts = distinct(column)
    return codes, without_gaps(texts, gaps, NO_NUMBER)


def _is_day_first(name: object, texts: Sequence[str]) -> bool | None:
    dates = list(filter(None, map(_DAY_AND_MONTH.match, texts)))
    for date in dates:
        if date[2] == "." or max(int(date[1]), int(date[3])) > 12:
            return int(date[3]) <= 12
    if unclear := [date[0] for date in dates if int(date[1]) != int(date[3])]:
        raise InputError(
            f"{unclear[0]} in the column {name!r} may have its day or its month first. Write dates as 2024-12-31, "
            "or list the column in the dataset option categorical"
        )
    return None


def _year_first(text: str, day_first: bool | None) -> str:
    if quarter := _QUARTER.fullmatch(text):
        return f"{quarter[1]}-{3 * int(quarter[2]) - 2:02}"
    if not (date := _DAY_AND_MONTH.match(text)):
        return text
    day, month = (date[1], date[3]) if day_first else (date[3], date[1])
    year = date[4] if len(date[4]) == 4 else f"{19 if int(date[4]) > 68 else 20}{date[4]}"
    return f"{year}-{month:0>2}-{day:0>2}{text[date.end() :]}" if int(month) <= 12 else "no date"
