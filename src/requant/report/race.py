"""A race in words, the same in the terminal and on the page."""

from requant.record import Contender, Race
from requant.report.units import count, decibels, duration

CONTENDER_COLUMNS = ("runtime", "file", "verdict", "median", "ratio", "SQNR")


def contender_cells(each: Contender) -> list[str]:
    return [
        each.runtime,
        "-" if each.status == "missing" else each.kind,
        each.status,
        "-" if each.seconds is None else duration(each.seconds),
        "-" if each.ratio is None else f"{each.ratio:.2f}",
        "-" if each.sqnr_db is None else decibels(each.sqnr_db),
    ]


def advice(race: Race) -> str:
    if (winner := race.winner) is None:
        return "No contender is verified to be right."
    text = f"Ship `{winner.path or winner.file}`{' as it is' * (not winner.compiled)} on {winner.runtime}."
    untouched = next((each for each in race.contenders if each.status == "right" and not each.compiled), None)
    if winner.compiled and winner.seconds and untouched and untouched.seconds:
        gain = untouched.seconds / winner.seconds
        text += f" It is {gain:.2f} times as fast as the untouched file at its best, on {untouched.runtime}."
    return text + (f" It has {count(winner.lossy_rewrites, 'lossy rewrite')}." if winner.lossy_rewrites else "")
