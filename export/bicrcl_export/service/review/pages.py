"""The page's addresses. Each reads a request, asks the desk, and fills a template or redirects.

An address always shows the same images, and a form is answered by a redirect. So Back and a reload
neither repeat a decision nor put another image in its way.
"""

import contextlib
import secrets
from collections import Counter
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from flask import (
    Blueprint,
    Flask,
    abort,
    current_app,
    g,
    redirect,
    render_template,
    request,
    url_for,
)
from jinja2 import StrictUndefined
from werkzeug import Response
from werkzeug.exceptions import HTTPException

from bicrcl.errors import BicrclError
from bicrcl.history.records import image_counts
from bicrcl.images import ImageError
from bicrcl.run.scenario import FEW_IMAGES
from bicrcl.utils.formatting import for_terminal
from bicrcl_export.service.review import naming, pictures
from bicrcl_export.service.review.desk import Desk
from bicrcl_export.service.review.ledger import Ledger
from bicrcl_export.service.review.store import ALONE, OWN, Case, Conflict
from bicrcl_export.service.updating.update import STEPS

GRID, ROWS = 24, 40  # images on a page of pictures, and on one of labels
SURE = 0.8  # the probability from which the model's answer is the default
Page = str | Response | tuple[str, int]
pages = Blueprint("pages", __name__)


def create_app(desk: Desk) -> Flask:
    app = Flask(__name__)
    app.config["SEND_FILE_MAX_AGE_DEFAULT"] = 86400  # their addresses end with this process
    app.extensions["desk"] = desk
    app.jinja_options = {"undefined": StrictUndefined}
    app.jinja_env.filters |= {"when": _when, "count_of": _count_of, "plain": for_terminal}
    app.jinja_env.filters |= {"file_name": _file_name}
    app.jinja_env.globals |= {"STEPS": STEPS, "FEW_IMAGES": FEW_IMAGES}
    app.jinja_env.globals |= {"inbox": desk.inbox, "here": _here, "settings": desk.settings}
    app.register_blueprint(pages)
    return app


def _desk() -> Desk:
    return current_app.extensions["desk"]


def _ledger() -> Ledger:
    """Made once a request, since catching up goes through every case."""
    return g.get("ledger") or g.setdefault("ledger", _desk().teacher.ledger())


def _file_name(case: Case) -> str:
    frame = "" if case.frame is None else f", frame {case.frame}"
    return for_terminal(Path(case.path).name or "An image whose file is gone") + frame


def _when(time: str) -> str:
    moment = datetime.fromisoformat(time).astimezone()
    return f"{moment.day} {moment:%b %Y, %H:%M}"


def _count_of(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _summary() -> dict[str, Any]:
    """What the bar at the top shows."""
    desk = _desk()
    step, lessons = desk.teacher.step, desk.store.lessons()
    live, due, standing = desk.inbox.view.model.number, 0, None
    with contextlib.suppress(BicrclError):  # the Teach page says why; the rest must stay usable
        live, due = desk.versions.live.number, desk.teacher.plan(_ledger()).size
        standing = desk.versions.standing(lessons[-1]) if lessons and step is None else None
    counts = {"waiting": len(desk.inbox.waiting()), "unread": desk.inbox.unread, "due": due}
    return counts | {"live": live, "step": step, "standing": standing}


def _case(name: str) -> Case:
    return _desk().inbox.case(name) or abort(404)


def _titles(but: str = "") -> dict[str, str]:
    return {name: each.title for name, each in _desk().classes().items() if name != but}


def _shown(field: str = "case") -> list[Case]:
    """The request names them as ID:REVISION, with the revision that was on screen."""
    pairs = (value.partition(":")[::2] for value in " ".join(request.values.getlist(field)).split())
    return [_case(name)._replace(revision=int(at) if at.isdecimal() else -1) for name, at in pairs]


@pages.before_app_request
def _find_tab() -> None:
    """Each tab carries a number in its addresses, so Undo never takes back another tab's action."""
    given = request.values.get("tab", 0, int)
    g.tab = given if 0 < given < 2**63 else secrets.randbits(48)


@pages.url_defaults
def _add_tab(endpoint: str, values: dict[str, Any]) -> None:
    values.setdefault("tab", g.tab)


def _here(**changes: Any) -> str:
    values: dict[str, Any] = {**request.args, **(request.view_args or {}), **changes}
    return url_for(str(request.endpoint), **values)


def _go(page: str, **values: Any) -> Response:
    return redirect(url_for(f".{page}", **values), 303)


def _back(field: str, page: str, say: tuple[str, str] | None = None, **values: Any) -> Response:
    """To the address in this `field` of the request, or else to `page`, with a note on it."""
    if say:
        _desk().notices[g.tab] = say
    place = request.values.get(field, "")
    ours = place.startswith(f"{request.script_root}/") and "//" not in place and place.isprintable()
    return redirect(place, 303) if ours else _go(page, **values)


def _fill(template: str, **values: Any) -> str:
    desk = _desk()
    g.classes, values["now"] = desk.classes(), values.get("now") or _summary()
    values |= {"action": desk.store.last_action(g.tab), "notice": desk.notices.pop(g.tab, None)}
    return render_template(f"{template}.html", **values)


@pages.after_app_request
def _keep_nothing(response: Response) -> Response:
    """The browser must not copy a patient's picture to its disk."""
    if request.endpoint != "static":
        response.headers["Cache-Control"] = "no-store"
    return response


@pages.app_errorhandler(BicrclError)
@pages.app_errorhandler(HTTPException)
def _explain(error: Exception) -> Page:
    status = 409 if isinstance(error, BicrclError) else getattr(error, "code", 500)
    return _fill("error", error=error, status=status, refused=isinstance(error, Conflict)), status


@pages.get("/status")
def status() -> Page:
    return render_template("status.html", now=_summary())


@pages.get("/")
def queue() -> Page:
    desk, now = _desk(), _summary()  # first, so that the page notices what arrives from here on
    if name := desk.inbox.next(g.tab):
        return _go("case", name=name)
    cases = desk.store.cases.values()
    skipped = sum(case.skipped and not case.label for case in cases)
    return _fill("empty", now=now, skipped=skipped, decided=any(case.label for case in cases))


@pages.get("/cases/<name>")
def case(name: str) -> Page:
    desk, ledger = _desk(), _ledger()
    case = _case(name)
    if case.is_open and "back" not in request.args:  # Undo or Back may have led here
        desk.inbox.give(g.tab, name)
    view = None if case.is_withdrawn else desk.inbox.scoring(name)
    probabilities, unfamiliarity = view.pool.answer(name) if view else ({}, 0)
    return _fill(
        "case",
        case=case,
        state=desk.teacher.state(case, ledger),
        learnt=ledger.label(case),
        readable=view is not None and desk.inbox.is_unchanged(name),
        probabilities=probabilities,
        unfamiliar=unfamiliarity > 1,
        sure=unfamiliarity <= 1 and max(probabilities.values(), default=0) >= SURE,
        others=len(desk.inbox.of_patient(case.patient)) - 1 if case.patient else 0,
    )


@pages.get("/cases/<name>/<any(whole, small, input, heat):kind>.png")
def picture(name: str, kind: str) -> Page:
    inbox, model = _desk().inbox, _desk().inbox.view.model
    case, label = inbox.reference.get(name) or _case(name), request.args.get("class")
    if name not in inbox.reference and (case.is_withdrawn or not inbox.is_unchanged(name)):
        abort(404)
    try:
        index = None if label is None else model.classes.index(label)
        return Response(pictures.render(kind, case.sample(), model, index), mimetype="image/png")
    except (ImageError, ValueError):
        abort(404)


@pages.get("/cases/<name>/similar")
def similar(name: str) -> Page:
    """With `more`, it passes over those that this tab's search has shown."""
    desk, example = _desk(), _case(name)
    passed = desk.passed.get(g.tab, set()) if "more" in request.args else set()
    own = [name] * (example.is_open and not passed)
    names = own + desk.inbox.similar(name, GRID - len(own), passed)
    desk.passed[g.tab] = passed | {*names}
    return _go("grid", like=name, cases=".".join(names))


@pages.get("/grid")
def grid() -> Page:
    desk, ledger = _desk(), _ledger()
    cases = filter(None, map(desk.inbox.case, request.args.get("cases", "").split(".")))
    rows = [(case, desk.teacher.state(case, ledger), ledger.label(case)) for case in cases]
    return _fill("similar", example=_case(request.args["like"]), rows=rows)


@pages.post("/decide")
def decide() -> Page:
    """The form has a `label`, or asks to `skip` the images or to `confirm` their own labels.

    It was on the page at `here`, and leads to the one at `back`.
    """
    desk, form, shown, classes = _desk(), request.form, _shown(), _desk().classes()
    label = naming.meant(form.get("label", ""), _titles())
    chosen = None if "skip" in form else OWN if "confirm" in form else label
    if not shown or not (label or "skip" in form or "confirm" in form):
        return _back("here", "queue", ("bad", "Select an image and a class. Nothing was saved."))
    if chosen and label not in classes and ("new" not in form or naming.objection(label, classes)):
        values: dict[str, Any] = form.to_dict(flat=False) | {"label": label}
        return _go("question", **values)
    try:
        desk.decide(shown, chosen, g.tab)
    except Conflict as conflict:
        return _back("here", "queue", ("bad", str(conflict)))
    if chosen and label not in classes:
        desk.classes()
        desk.store.entitle(label, naming.tidied(form.get("title", "")))
    return _back("back", "queue")


@pages.get("/question")
def question() -> Page:
    label, classes = request.args["label"], _desk().classes()
    close = [x for x in classes if naming.close_to(label, [x, classes[x].title or x])]
    objection = naming.objection(label, classes)
    return _fill("question", label=label, close=close, objection=objection, cases=_shown())


@pages.post("/undo")
def undo() -> Page:
    first, *more = _desk().undo(g.tab, request.form.get("action", type=int)).before
    now = f"is labelled {first.label} again" if first.label else "has no label now"
    now = f"{len(more) + 1} images are as they were" if more else f"{_file_name(first)} {now}"
    return _back("here", "case", ("good", f"Undone: {now}."), name=first.id)


@pages.get("/leave")
def leave() -> Page:
    return _back("back", "queue")


@pages.post("/unskip")
def unskip() -> Page:
    _desk().store.unskip()
    return _go("queue")


@pages.route("/classes", methods=["GET", "POST"])
def classes() -> Page:
    """The form has each class's `name`, its `title`, and its `new` name."""
    desk, known, form = _desk(), _desk().classes(), request.form
    if request.method == "GET":
        counts = Counter(case.label for case in desk.store.cases.values())
        own = {x for x in known if counts[x] and desk.learnt_here(x) is not None}
        reference = desk.teacher.reference_classes
        return _fill("classes", counts=counts, own=own, reference=reference)
    if "name" not in form:
        abort(400)
    for old, title in zip(form.getlist("name"), form.getlist("title"), strict=False):
        if title and (other := naming.meant(title, _titles(but=old))) in known.keys() - {old}:
            cause = f"“{title}” already stands for {other}. To join two classes, rename one."
            return _back("here", "classes", ("bad", cause))
        desk.store.entitle(old, naming.tidied(title))
    for old, typed in zip(form.getlist("name"), form.getlist("new"), strict=False):
        others = _titles(but=old)
        if typed == old or (new := naming.meant(typed, others)) == old:
            continue
        if new in others and "join" not in form:
            return _go("classes", name=old, join=new)
        if new not in others and (objection := naming.objection(new, others)):
            return _back("here", "classes", ("bad", f"{old} was not renamed. {objection}"))
        desk.rename(old, new)
    return _back("here", "classes", ("good", "The names are saved."))


@pages.get("/teach")
def teach() -> Page:
    desk = _desk()
    desk.inbox.settled.wait(2)
    now, versions, ledger = _summary(), desk.versions, _ledger()
    lesson, plan = next(reversed(desk.store.lessons()), None), desk.teacher.plan(ledger)
    run, classes = lesson and versions.run_from(lesson), desk.classes()
    known, due = image_counts(versions.space.live_run().tasks), plan.learn + plan["to forget"]
    return _fill(
        "teach",
        now=now,
        plan=plan,
        known=known,
        clashes=[x for x in classes if naming.is_respelt(x, classes) and x in plan.counts | known],
        lesson=lesson,
        run=run,
        lacking=run and sum(run.holdings.label(case.sample()) != case.label for case in due),
        gone=known.keys() - image_counts(run.tasks) if run else (),
        doubted=[(case, desk.teacher.state(case, ledger)) for case in desk.doubted(_ledger())],
        likely=desk.likely,
        leftovers=versions.leftovers(),
    )


@pages.post("/teach")
def start() -> Page:
    """Any cases in `aside` are set aside first."""
    desk, form = _desk(), request.form
    if shown := _shown("aside"):
        desk.decide(shown, None, g.tab)
    if not shown or desk.teacher.plan(_ledger()).size:
        desk.teacher.start(form.getlist("refer"), "only_withdrawals" in form)
    return _go("teach")


@pages.post("/lessons/<int:number>/promote")
def promote(number: int) -> Page:
    desk = _desk()
    lesson = next((x for x in desk.store.lessons() if x.number == number), None) or abort(404)
    if (unchecked := lesson.outcome.get("unchecked")) and "accept" not in request.form:
        raise Conflict(f"Confirm that {', '.join(unchecked)} may go live unchecked.")
    desk.versions.promote(lesson)
    desk.inbox.follow()
    return _go("teach")


@pages.get("/history")
def history() -> Page:
    versions = _desk().versions
    offer, leftovers = versions.rollback_on_offer(), versions.leftovers()
    return _fill("history", rows=versions.history(), offer=offer, leftovers=leftovers)


@pages.post("/rollback/<int:live>/<int:target>")
def rollback(live: int, target: int) -> Page:
    _desk().versions.roll_back(live, target, "accept" in request.form)
    _desk().inbox.follow()
    return _back("here", "history", ("good", f"Version {target} is live again."))


@pages.get("/labels")
def labels() -> Page:
    """A table, or with `view` a grid, of those of `_listed` that pass the filters."""
    desk, asked, ledger = _desk(), request.args, _ledger()
    held, size = ledger.holdings, GRID if "view" in asked else ROWS
    if version := asked.get("version", type=int):
        held = desk.versions.held_by(desk.versions.live.sibling(version)) or abort(404)
    rows = [(c, desk.teacher.state(c, ledger), held.label(c.sample())) for c in _listed()]
    query = asked.get("q", "").strip().casefold()
    rows = [
        (case, state, learnt)
        for case, state, learnt in rows
        if (learnt if version else state != "open" or asked.keys() & {"of", "likely"})
        if asked.get("class", "") in ("", learnt if version else case.label or learnt)
        if query in f"{Path(case.path).name}\n{case.patient or ''}".casefold()
    ]
    rows = [row for row in rows if (row[0].patient or "").casefold() == query != ""] or rows
    states = Counter(state for _, state, _ in rows)
    rows = [row for row in rows if asked.get("state", "") in ("", row[1])]
    last_page = max(-(-len(rows) // size), 1)
    page, patients = (
        min(max(asked.get("page", 1, int), 1), last_page),
        desk.store.withdrawn_patients(),
    )
    return _fill(
        "labels",
        rows=rows[(page - 1) * size : page * size],
        total=len(rows),
        states=states,
        plan=desk.teacher.plan(ledger),
        page=page,
        last_page=last_page,
        version=version,
        patients={x: (time, len(desk.inbox.of_patient(x))) for x, time in patients.items()},
    )


def _listed() -> list[Case]:
    """The `doubted` cases, those `likely` to be of a class, a patient's, or all."""
    desk, asked = _desk(), request.args
    if "doubted" in asked:
        return desk.doubted(_ledger())
    if "likely" in asked:
        return desk.likely(asked["likely"])
    if "of" in asked:
        own = desk.inbox.of_patient(_case(asked["of"]).patient or "")
        return sorted((_case(case.id) for case in own), key=_file_name)
    return sorted(desk.inbox.cases(), key=lambda case: (-case.first, case.id))


@pages.get("/labels/forget.csv")
def to_forget() -> Page:
    return Response(_desk().to_forget(), mimetype="text/csv")


@pages.get("/labels/table")
def table() -> Page:
    text, suffix = _desk().table()
    headers = {"Content-Disposition": f"attachment; filename=labels{suffix}"}
    return Response(
        text, headers=headers, mimetype="text/csv" if suffix == ".csv" else "text/plain"
    )


@pages.route("/withdraw", methods=["GET", "POST"])
def withdraw() -> Page:
    """One `case`, or a `patient`. The page asks first."""
    desk, patient = _desk(), request.values.get("patient", ALONE).strip()
    if not patient and "case" not in request.values:
        raise Conflict("Type the patient's id.")
    case = None if patient else _case(request.values["case"])
    cases = [case] if case else desk.inbox.of_patient(patient)
    if request.method == "POST" and (cases or "accept" in request.form):
        desk.withdraw(case, patient)
        desk.store.end_undo(g.tab)  # or Undo would take back a label in its place
        return _back("back", "labels", ("good", f"Withdrew {_count_of(len(cases), 'image')}."))
    ledger, known = _ledger(), {c.patient for c in desk.inbox.cases() if c.patient}
    folded = {name.casefold(): name for name in known}
    close = [folded[name] for name in get_close_matches(patient.casefold(), folded)]
    learnt = sum(bool(ledger.label(case)) for case in cases) if ledger.is_known else None
    done = all(_case(case.id).is_withdrawn for case in cases)
    return _fill("withdraw", patient=patient, cases=cases, learnt=learnt, close=close, done=done)


@pages.post("/restore")
def restore() -> Page:
    _desk().store.restore(request.form.get("case"), request.form.get("patient"))
    return _back("here", "labels", ("good", "Restored. The erased labels do not come back."))


@pages.get("/unreadable")
def unreadable() -> Page:
    return _fill("unreadable", files=sorted(_desk().inbox.unreadable().items()))
