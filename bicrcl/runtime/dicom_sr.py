"""A group's answer as a DICOM Structured Report: a TID 1500 report with one TID 1501 group."""

import io
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydicom
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import UID

from bicrcl.data.sample import Sample
from bicrcl.decisions.answers import Batch
from bicrcl.decisions.csv_rows import is_unfamiliar
from bicrcl.decisions.groups import members
from bicrcl.errors import BicrclError, listing, suggestion
from bicrcl.history.lineage import tag_of
from bicrcl.images import dicom_tags
from bicrcl.images.files import quietly
from bicrcl.runtime.options import ReportOptions, Rule
from bicrcl.utils.blame import blaming
from bicrcl.utils.names import composed
from bicrcl.utils.progress import log
from bicrcl.utils.storage import writable_folder, write_output_file
from bicrcl.version import __version__

with blaming("--dicom-sr", ModuleNotFoundError, advice="pip install 'bicrcl[dicom-sr]' adds it"):
    from highdicom import sr
    from highdicom.coding_schemes import CodingSchemeIdentificationItem
    from pydicom.sr.codedict import codes

Tags = dict[str, str]
UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")
PATIENT = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")
WHEN = ("StudyDate", "StudyTime")
# What files a report with its images. The rest of a header stays out, and so do its faults.
COPIED = [*PATIENT, *WHEN, "PatientSex", "AccessionNumber", "StudyID", "StudyDescription"]
COPIED += ["ReferringPhysicianName"]
SCHEME = "99BICRCL"  # a private scheme's name begins with 99
NAMESPACE = uuid.UUID("5d0c8a0e-7b1f-4c53-9a36-2f4be1c7d908")  # a change would change every UID
NOTICE = "Not for clinical use"
SERIES_NUMBER = 9900  # after the scanner's own


class Reports:
    """Made before the model runs, so that a wrong call costs nothing and writes nothing."""

    def __init__(
        self,
        asked: ReportOptions,
        rule: Rule,
        images: Sequence[Any],
        groups: Sequence[str],
        checksum: str | None,
    ) -> None:
        self._rule, self._rows, self._checksum = rule, members(groups), checksum
        self._codes = class_codes(asked.codes or {}, rule.blank.classes)
        if not all(isinstance(image, Sample) and image.is_file for image in images):
            raise BicrclError("--dicom-sr reports on DICOM files, so give the images as paths")
        paths = dict.fromkeys(map(str, images))
        self._tags = {p: dicom_tags(p, (*UIDS, *PATIENT, *WHEN, "NumberOfFrames")) for p in paths}
        if lacking := [path for path, tags in self._tags.items() if not tags.keys() >= {*UIDS}]:
            raise BicrclError(
                "--dicom-sr: these are not DICOM, or lack the UID of their study, series or image; "
                f"leave them out:{listing(lacking, 5)}"
            )
        for rows in self._rows.values():
            check_one_patient({(path := str(images[row])): self._tags[path] for row in rows})
        self._folder = writable_folder(Path(str(asked.dicom_sr)))

    def write(self, batch: Batch, answers: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Each answer gets its `report`. A group with no label has one only if it is referred."""
        files = {}
        for answer in answers:
            answer["report"] = None
            if "error" not in answer or answer.get("refer"):
                with quietly():
                    report = self._report(batch, answer)
                    report.save_as(content := io.BytesIO(), enforce_file_format=True)
                answer["report"] = str(path := self._folder / f"{report.SOPInstanceUID}.dcm")
                files[path] = content.getvalue()
        new = [path for path in files if not path.exists()]  # one UID must stay one content
        for path in new:
            write_output_file(path, files[path], private=True)
        log.info("DICOM reports in %s: %d, of which %d new", self._folder, len(files), len(new))
        return answers

    def _report(self, batch: Batch, answer: dict[str, Any]) -> Dataset:
        rows, checksum = self._rows[answer["group"]], self._checksum
        files = {path: self._tags[path] for path in (str(batch.images[row]) for row in rows)}
        # The latest study comes first, and the report belongs to that one.
        order = sorted(files, key=lambda p: [files[p].get(k, "") for k in WHEN + UIDS])[::-1]
        pictures = {batch.name(row): self._reference(batch.images[row]) for row in rows}
        model = [f"version {batch.version}"] * (batch.version is not None)
        model += [f"checksum {checksum[:16]}"] if checksum else []
        settings = self._settings(batch)
        uid = uid_of(
            sorted({(*pictures[batch.name(row)], row in batch.errors) for row in rows}),
            [files[order[0]].get(key) for key in (*PATIENT, *UIDS)],
            model,
            settings,
            [code[:3] for code in self._codes.values()],
            # Rounding moves the probabilities, so they count only if nothing else names the model.
            [] if checksum else [round(p, 2) for p in answer.get("probabilities", {}).values()],
            (comment(answer), answer["images"]),
        )
        drivers = dict.fromkeys(pictures[name] for name in answer.get("drivers", []))
        (group,) = measured = sr.MeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(uid_of(uid, "finding"), "bicrcl"),
            finding_type=self._codes.get(answer.get("label", "")),
            algorithm_id=sr.AlgorithmIdentification(
                "bicrcl", ", ".join(model) or "an unsaved run", settings
            ),
            measurements=measurements(answer, self._codes),
            qualitative_evaluations=evaluations(answer, self._codes),
        )
        words = sr.TextContentItem(codes.DCM.Comment, comment(answer), "CONTAINS")
        group.ContentSequence.extend([*(source_item(*driver) for driver in drivers), words])
        return document(uid, measured, {path: files[path] for path in order})

    def _reference(self, image: Sample) -> tuple[str, str, int]:
        """Its SOP class and instance, and its frame from 1, or 0 in a file of one picture."""
        tags = self._tags[str(image)]
        several = tags.get("NumberOfFrames", "1").lstrip("+0") not in ("", "1")
        frame = image.frame + 1 if several and image.frame is not None else 0
        return tags["SOPClassUID"], tags["SOPInstanceUID"], frame

    def _settings(self, batch: Batch) -> list[str]:
        """All that shapes an answer besides the model and the images."""
        found = [f"aggregate {self._rule.pooling}"]
        if self._rule.positive:
            found.append(f"positive {', '.join(self._rule.positive)}")
        if batch.scores.thresholds is not None:
            pairs = zip(batch.classes, batch.scores.thresholds, strict=True)
            found += [f"threshold {threshold:g} for {name}" for name, threshold in pairs]
        elif batch.screening:
            found.append(f"threshold {batch.screening.threshold:g} by {batch.screening.pooling}")
        return found


def check_one_patient(files: Mapping[str, Tags]) -> None:
    """The ID must be the same. An anonymiser may give all one ID, so the rest must not differ."""
    for key in PATIENT:
        values = {tags.get(key, ""): path for path, tags in files.items()}
        if key != "PatientID":
            values = {text: p for v, p in values.items() if (text := v.casefold().strip("^= "))}
        if len(values) > 1:
            raise BicrclError(
                f"--dicom-sr: a report is for one patient, but these files of one group differ in "
                f"{key}; correct them, or group them apart:{listing([*values.values()], 5)}"
            )


def class_codes(given: Mapping[str, str] | Sequence[str], classes: list[str]) -> dict[str, Code]:
    """For every class: the one that is given, or a private one that follows from its name."""
    found = {name: private_code(name) for name in classes}
    texts = [*map("=".join, given.items())] if isinstance(given, Mapping) else given
    for text in [texts] if isinstance(texts, str) else texts:
        if not (parts := re.fullmatch(r"(.+)=([\w-]{1,16}):([\w.-]+)(?::(.*\S.*))?", text, re.A)):
            raise BicrclError(
                f"--code takes CLASS=SCHEME:VALUE[:MEANING], such as mass=SCT:4147007, not {text!r}"
            )
        if (name := composed(parts[1])) not in classes:
            raise BicrclError(f"--code: no class {name!r}; {suggestion(name, classes)}")
        if found[name] != private_code(name):
            raise BicrclError(f"--code: {name!r} is named more than once")
        found[name] = Code(parts[3], parts[2], meaning(parts[4] or name))
    return found


def private_code(name: str) -> Code:
    return Code(tag_of(name), SCHEME, meaning(name))


def meaning(text: str) -> str:
    """DICOM allows no backslash, and 64 characters, which some readers count as bytes."""
    whole = " ".join(text.replace("\\", "/").split()).encode()
    return (whole if len(whole) <= 64 else whole[:30] + b"..." + whole[-30:]).decode(
        errors="ignore"
    )


def uid_of(*facts: object) -> str:
    """The standard keeps 2.25 for UIDs that are made from a UUID."""
    return f"2.25.{uuid.uuid5(NAMESPACE, ascii(facts)).int}"


def comment(answer: Mapping[str, Any]) -> str:
    """The answer in words, with its names in full."""
    named = answer.get("label") or answer.get("error") or ", ".join(answer["findings"])
    parts = [NOTICE, f"Answer: {named or 'no finding'}"]
    parts += ["The images are unfamiliar, so that cannot be trusted"] * is_unfamiliar(answer)
    parts += [f"Referred: {answer['refer_reason']}"] if answer.get("refer") else []
    return ". ".join(parts) + "."


def measurements(answer: Mapping[str, Any], classes: dict[str, Code]) -> list[sr.Measurement]:
    counts = {
        "Images that voted": answer["images"],
        "Unfamiliar images": answer.get("unfamiliar_images", 0),
        "Unreadable images": answer["failed"],
    }
    percent, kind = codes.UCUM.Percent, codes.DCM.Probability
    return [
        sr.Measurement(classes[name], round(100 * probability, 2), percent, derivation=kind)
        for name, probability in answer.get("probabilities", {}).items()
    ] + [sr.Measurement(private_code(k), n, codes.UCUM.NoUnits) for k, n in counts.items()]


def evaluations(answer: Mapping[str, Any], classes: dict[str, Code]) -> list[Any]:
    found, yes_or_no = [], (codes.SCT.No, codes.SCT.Yes)
    if "label" in answer:
        found.append((private_code("Label"), classes[answer["label"]]))
    if "findings" in answer:
        present = (codes.SCT.Absent, codes.SCT.Present)
        found += [(code, present[name in answer["findings"]]) for name, code in classes.items()]
    if "error" not in answer:
        flag = is_unfamiliar(answer) or answer.get("refer_reason") == "unfamiliar"
        found.append((private_code("Unfamiliar"), yes_or_no[flag]))
    if "refer" in answer:
        found.append((private_code("Referred"), yes_or_no[answer["refer"]]))
    if reason := answer.get("refer_reason"):
        found.append((private_code("Reason for the referral"), private_code(reason)))
    return [sr.QualitativeEvaluation(name, value) for name, value in found]


def source_item(kind: str, uid: str, frame: int) -> Dataset:
    """Readers refuse an IMAGE item for another class of object, such as a map of doses."""
    if "Image Storage" in UID(kind).name:
        return sr.SourceImageForMeasurementGroup(kind, uid, [frame] if frame else None)
    return sr.CompositeContentItem(codes.DCM.SourceOfMeasurement, kind, uid, "CONTAINS")


def document(uid: str, group: Any, files: Mapping[str, Tags]) -> Dataset:
    """In the patient and the study of the first file."""
    evidence: list[Any] = [Dataset() for _ in files]
    for image, tags in zip(evidence, files.values(), strict=True):
        image.update({key: tags[key] for key in UIDS})
    # highdicom fails where one of these is missing or malformed, so it gets blanks.
    evidence[0].update({key: "" for key in COPIED if key != "IssuerOfPatientID"})
    device = sr.DeviceObserverIdentifyingAttributes(uid_of("device"), "bicrcl")
    context = sr.ObservationContext(None, sr.ObserverContext(codes.DCM.Device, device))
    report = sr.Comprehensive3DSR(
        evidence,
        sr.MeasurementReport(context, codes.SCT.ImagingProcedure, [group]),
        series_instance_uid=uid_of(uid, "series"),
        series_number=SERIES_NUMBER,
        sop_instance_uid=uid,
        instance_number=1,
        manufacturer="bicrcl",
        software_versions=__version__,
        series_description=f"bicrcl: {NOTICE}",
        is_complete=True,
        coding_schemes=[CodingSchemeIdentificationItem(SCHEME, name="bicrcl")],
        specific_character_set="ISO_IR 192",  # UTF-8, since the source's may not spell a class
    )
    with blaming(path := next(iter(files))):
        source = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=[*COPIED])
    source.decode()
    report.update({source[key].tag: source[key] for key in COPIED if key in source})
    return report
