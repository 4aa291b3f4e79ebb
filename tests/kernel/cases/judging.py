"""Holds the JSON records of a case's trace against its answer, in a guest or in a replay."""

from tests.kernel.cases.answers import ANSWERS


def of_type(records, kind):
    return [record for record in records if record["type"] == kind]


def verdict_of(record):
    if record["type"] == "call":
        return {**record["verdict"], "call": "{call} by {process[comm]}: {errno}".format(**record)}
    return record["verdict"]


def losses(records, *, routine=False):
    """The verdicts of the drops and the failed calls."""
    verdicts = [verdict_of(record) for record in records if record["type"] in ("packet", "call")]
    return [each for each in verdicts if each["kind"] in ("dropped", "failed") and each["routine"] == routine]


def described(verdicts):
    fields = ("cause", "subcause", "netns", "function", "reason", "headline", "explanation", "rule", "check")
    return "\n".join([*dict.fromkeys(str([verdict[field] for field in fields]) for verdict in verdicts)][:8])


def assert_is_answered(name, records, paste=None):
    """`paste` runs a check and gives what it prints, which takes the case's network."""
    answer = ANSWERS[name]
    if name.startswith("healthy-"):
        _assert_raises_no_alarm(answer, records)
    else:
        assert records[-1]["command_exit"] not in (0, None)
        _assert_has_its_losses_and_no_other(answer, losses(records), paste)
        _assert_has_one_finding(answer, records, paste)
    assert losses(records, routine=True) or not answer.has_routine_drops


def assert_is_cured(records):
    assert records[-1]["command_exit"] == 0 and records[-1]["packets"], records[-1]
    assert not of_type(records, "finding"), of_type(records, "finding")


def _assert_raises_no_alarm(answer, records):
    _assert_has_its_losses_and_no_other(answer, losses(records), None)
    assert records[-1]["command_exit"] == 0 and records[-1]["verdicts"]["delivered"]
    assert not of_type(records, "finding") and not of_type(records, "finding-update")
    notes = of_type(records, "note")
    for note in answer.notes:
        assert any(note.is_like(each) and not note.lacking_in(each, None) for each in notes), notes
    if not answer.notes:
        outcomes = [
            each["outcome"] for each in of_type(records, "conversation") if each["flow"]["proto"] != "udp"
        ]
        assert outcomes == ["completed"] * answer.connections


def _assert_has_its_losses_and_no_other(answer, found, paste):
    for loss in answer.losses:
        its = [verdict for verdict in found if loss.is_like(verdict)]
        assert its, f"no {loss} among:\n{described(found)}"
        lacking = loss.lacking_in(its[0], printed := paste and paste(its[0]))
        assert not lacking, f"{lacking} not in {described(its[:1])}\n{printed}"
    known = (*answer.losses, *answer.consequences)
    others = [verdict for verdict in found if not any(loss.is_like(verdict) for loss in known)]
    assert not others, described(others)


def _assert_has_one_finding(answer, records, paste):
    expected, findings = answer.finding or answer.losses[0], of_type(records, "finding")
    assert len(findings) == 1 and expected.is_like(findings[0]), findings
    # A failed call's name and error are in its headline.
    call = next((verdict_of(each)["call"] for each in of_type(records, "call")), None)
    finding = {**findings[0], "call": call}
    assert not expected.lacking_in(finding, paste(finding) if paste and expected.prints else None), finding
    assert answer.root_cause in (None, finding["root_cause"]), finding
    blamed = sorted(
        (each["kind"], each["netns"], each["text"]) for each in finding["decisions"] if each["blamed"]
    )
    if answer.blamed is not None:
        assert finding["root_cause"] == answer.root_cause, finding
        assert [each[:2] for each in blamed] == [each[:2] for each in answer.blamed], finding
        assert all(wanted[2] in each[2] for wanted, each in zip(answer.blamed, blamed)), finding
    if answer.outcome:
        [conversation] = [
            each for each in of_type(records, "conversation") if each["id"] in finding["conversations"]
        ]
        assert conversation["outcome"] == answer.outcome, conversation
