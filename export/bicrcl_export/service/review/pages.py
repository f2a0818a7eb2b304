"""The page's addresses. Each reads a request, asks the desk, and fills a template or redirects."""

from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

from flask import Blueprint, Flask, abort, current_app, redirect, render_template, request, url_for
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
from bicrcl_export.service.review.store import ALONE, Case, Conflict
from bicrcl_export.service.updating.update import STEPS

KEYS, NEW_KEYS = 9, 3  # the digits that choose a class, and those of them kept for new ones
GRID, ROWS = 24, 40  # images on a page of similar ones, and on one of labels
Page = str | Response | tuple[str, int]
pages = Blueprint("pages", __name__)


def create_app(desk: Desk) -> Flask:
    app = Flask(__name__)
    app.config["SEND_FILE_MAX_AGE_DEFAULT"] = 86400  # their addresses end with this process
    app.extensions["desk"] = desk
    app.jinja_options = {"undefined": StrictUndefined}
    app.jinja_env.filters |= {"when": _when, "count_of": _count_of, "plain": for_terminal}
    app.jinja_env.filters |= {"file_name": lambda path: for_terminal(Path(path).name)}
    app.jinja_env.globals |= {"STEPS": STEPS, "FEW_IMAGES": FEW_IMAGES}
    app.register_blueprint(pages)
    return app


def _desk() -> Desk:
    return current_app.extensions["desk"]


def _when(time: str) -> str:
    moment = datetime.fromisoformat(time).astimezone()
    return f"{moment.day} {moment:%b %Y, %H:%M}"


def _count_of(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _summary() -> dict[str, Any]:
    """What the bar at the top shows."""
    desk = _desk()
    step, live, lessons = desk.teacher.step, desk.inbox.view.model.number, desk.store.lessons()
    due, standing = 0, None
    try:
        due = desk.teacher.plan(desk.teacher.live_run()).size
        standing = desk.versions.standing(lessons[-1]) if lessons and step is None else None
    except BicrclError:  # the Teach page says why, and the rest must stay usable
        pass
    counts = {"waiting": len(desk.inbox.waiting()), "unread": desk.inbox.unread, "due": due}
    return counts | {"live": live, "step": step, "standing": standing}


def _case(name: str) -> Case:
    return _desk().inbox.case(name) or abort(404)


def _last_action() -> int | None:
    """Each tab carries its own in its address, so Undo never takes back another tab's."""
    number = request.values.get("after", type=int)
    return number if number and 0 < number < 2**63 else None


def _go(page: str, **values: Any) -> Response:
    return redirect(url_for(f".{page}", **values), 303)


def _fill(template: str, **values: Any) -> str:
    desk, after = _desk(), _last_action()
    shared: dict[str, Any] = {
        "after": after,
        "action": desk.store.action(after),
        "classes": desk.classes(),
    }
    shared |= {"alert": None, "now": values.get("now") or _summary()}
    return render_template(f"{template}.html", **shared | values)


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
    if name := desk.inbox.next():
        return _show(_case(name), now=now)
    skipped = sum(case.skipped for case in desk.store.cases.values())
    reviewed = any(not case.is_open for case in desk.store.cases.values())
    return _fill("empty", now=now, inbox=desk.inbox, skipped=skipped, decided=reviewed)


@pages.get("/cases/<name>")
def case(name: str) -> Page:
    return _show(_case(name))


def _show(case: Case, **values: Any) -> str:
    desk, run = _desk(), _desk().versions.held_by(_desk().versions.live)
    view = None if case.is_withdrawn else desk.inbox.scoring(case.id)
    probabilities, unfamiliarity = view.pool.answer(case.id) if view else ({}, 0)
    sought, new = desk.inbox.sought(), desk.new_classes()
    if len(new) > NEW_KEYS and sought:
        new.sort(key=lambda name: name != sought)
    new = new[:NEW_KEYS]
    return _fill(
        "case",
        case=case,
        state=desk.status(case, run),
        learnt=run.label(case.sample()) if run else None,
        readable=view is not None and desk.inbox.is_unchanged(case.id),
        likeliest=list(islice(probabilities.items(), KEYS - len(new))),
        new=list(enumerate(new, KEYS - len(new) + 1)),
        unfamiliar=unfamiliarity > 1,
        sought=sought,
        inbox=desk.inbox,
        **values,
    )


@pages.get("/cases/<name>/<any(whole, small, input, heat):kind>.png")
def picture(name: str, kind: str) -> Page:
    desk, case = _desk(), _case(name)
    if case.is_withdrawn or not desk.inbox.is_unchanged(name):
        abort(404)
    try:
        content = pictures.render(kind, case.sample(desk.settings.frame), desk.inbox.view.model)
    except ImageError:
        abort(404)
    return Response(content, mimetype="image/png")


@pages.get("/cases/<name>/similar")
def similar(name: str) -> Page:
    return _grid(_case(name))


def _grid(example: Case, **values: Any) -> str:
    desk = _desk()
    if example.is_withdrawn:
        abort(404)
    own = [example] * (example.label is None)
    names = desk.inbox.similar(example.id, GRID - len(own))
    cases = [*own, *filter(None, map(desk.inbox.case, names))]
    values = {"chosen": [case.id for case in own], "typed": example.label or ""} | values
    return _fill("similar", example=example, cases=cases, **values)


@pages.post("/decide")
def decide() -> Page:
    """The form's `case`s are ID:REVISION. It has a `label`, or asks to `skip`."""
    desk, form, shown = _desk(), request.form, []
    for name, _, revision in (value.partition(":") for value in form.getlist("case")):
        shown.append(_case(name)._replace(revision=int(revision) if revision.isdecimal() else -1))
    example = _case(form["example"]) if "example" in form else None
    typed, classes = form.get("label", ""), desk.classes()
    label = typed if typed in classes else naming.tidied(typed)

    def again(alert: str, status: int) -> Page:
        if example:
            return _grid(example, alert=alert, typed=label, chosen=[c.id for c in shown]), status
        return (_show(_case(shown[0].id), alert=alert), status) if shown else abort(400)

    if not shown:
        return again("Select at least one image.", 400)
    if "skip" not in form and label not in classes:
        objection = naming.objection(label, classes)
        close = naming.close_to(label, classes) if label else []
        if close and (objection or "new" not in form):
            return _fill("question", label=label, close=close, objection=objection, cases=shown)
        if objection:
            return again(objection, 400)
    try:
        action = desk.store.decide(shown, None if "skip" in form else label, _last_action())
    except Conflict as conflict:
        return again(str(conflict), 409)
    if example:
        return _go("similar", name=example.id, after=action)
    return _go("labels" if form.get("back") == "labels" else "queue", after=action)


@pages.post("/undo")
def undo() -> Page:
    case, previous = _desk().undo(_last_action() or abort(400))
    if "example" in request.form:
        return _go("similar", name=request.form["example"], after=previous)
    return _go("case", name=case.id, after=previous)


@pages.post("/unskip")
def unskip() -> Page:
    _desk().store.unskip()
    return _go("queue")


@pages.get("/teach")
def teach() -> Page:
    desk = _desk()
    desk.inbox.settled.wait(2)
    now, lessons, versions = _summary(), desk.store.lessons(), desk.versions
    lesson = lessons[-1] if lessons else None
    return _fill(
        "teach",
        plan=desk.teacher.plan(run := desk.teacher.live_run()),
        model=desk.inbox.view.model,
        known=image_counts(run.tasks),
        now=now,
        step=now["step"],
        lesson=lesson,
        standing=now["standing"],
        run=lesson and versions.run_from(lesson),
        leftovers=versions.leftovers(),
        settings=desk.settings,
    )


@pages.post("/teach")
def start() -> Page:
    _desk().teacher.start(request.form.getlist("refer"), "only_withdrawals" in request.form)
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
    return _go("history")


@pages.get("/labels")
def labels() -> Page:
    desk, query, now = _desk(), request.args.get("q", "").strip(), _summary()
    only, page = request.args.get("class"), max(request.args.get("page", 1, int), 1)
    version = request.args.get("version", type=int)
    lessons = [] if version is None else [x for x in desk.store.lessons() if x.version == version]
    # The live version has the tasks of those before it, whose own runs may have been deleted.
    holder = next(filter(None, map(desk.versions.version_of, lessons)), desk.versions.live)
    taught = desk.versions.taught_by(lessons, holder)
    cases = [
        case
        for case in reversed(desk.store.cases.values())
        if not case.is_open and (not only or case.label == only)
        if version is None or taught(case)
        if query.casefold() in f"{Path(case.path).name}\n{case.patient or ''}".casefold()
    ]
    run, shown = desk.versions.held_by(desk.versions.live), cases[(page - 1) * ROWS : page * ROWS]
    return _fill(
        "labels",
        rows=[(c, desk.status(c, run), desk.inbox.is_unchanged(c.id)) for c in shown],
        now=now,
        total=len(cases),
        missing=sum(not desk.inbox.present(c.id) for c in desk.store.cases.values() if c.label),
        page=page,
        last_page=-(-len(cases) // ROWS),
        query=query,
        only=only,
        version=version,
        patients=desk.store.withdrawn_patients(),
    )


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
    if request.method == "POST":
        desk.withdraw(case, patient)
        return _go("labels")
    cases = [case] if case else desk.inbox.of_patient(patient)
    run = desk.versions.held_by(desk.versions.live)
    learnt = sum(bool(run and run.label(case.sample())) for case in cases)
    return _fill("withdraw", patient=patient, cases=cases, learnt=learnt, inbox=desk.inbox)


@pages.post("/restore")
def restore() -> Page:
    _desk().store.restore(request.form.get("case"), request.form.get("patient"))
    return _go("labels")


@pages.get("/unreadable")
def unreadable() -> Page:
    return _fill("unreadable", files=sorted(_desk().inbox.unreadable().items()))
