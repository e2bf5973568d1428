"""A minimal MIMIC-IV directory: one patient, admitted to the ICU on 2156-01-01 at midnight."""

import gzip

REQUIRED_TABLES = {
    "hosp/patients": "subject_id,gender,anchor_age,anchor_year\n10000001,F,60,2150",
    "hosp/admissions": "subject_id,hadm_id,admittime,dischtime,deathtime,"
    "insurance,race,hospital_expire_flag\n"
    "10000001,21,2155-12-31 20:00:00,2156-01-09 00:00:00,,Other,WHITE - OTHER EUROPEAN,1",
    "icu/icustays": "subject_id,hadm_id,stay_id,first_careunit,last_careunit,intime,outtime\n"
    "10000001,21,31,MICU,MICU,2156-01-01 00:00:00,2156-01-05 00:00:00",
    "icu/d_items": "itemid,label,category\n220045,Heart Rate,Vitals\n221906,Norepinephrine,Medications\n"
    "225158,NaCl,Fluids/Intake\n226512,Admission Weight (Kg),General",
    "icu/chartevents": "stay_id,charttime,storetime,itemid,value,valuenum,valueuom\n"
    "31,2156-01-01 01:00:00,,220045,80,80,bpm",
}
OPTIONAL_TABLE_HEADERS = {
    "icu/inputevents": "stay_id,starttime,endtime,itemid,amount,amountuom,patientweight,statusdescription",
    "icu/outputevents": "stay_id,charttime,storetime,itemid,value,valueuom",
    "icu/procedureevents": "stay_id,starttime,endtime,itemid,value,statusdescription",
    "hosp/labevents": "subject_id,itemid,charttime,storetime,value,valuenum,valueuom,comments",
    "hosp/d_labitems": "itemid,label,fluid",
    "hosp/microbiologyevents": "subject_id,micro_specimen_id,chartdate,charttime,spec_type_desc,test_name",
    "hosp/diagnoses_icd": "subject_id,hadm_id,icd_code,icd_version",
    "hosp/d_icd_diagnoses": "icd_code,icd_version,long_title",
}


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def write_minimal_mimic(root, suffix=".csv", **extra_rows):
    """Write the tables under `root`. Each keyword lists CSV rows to append to the table of that name."""
    for name, text in (REQUIRED_TABLES | OPTIONAL_TABLE_HEADERS).items():
        rows = extra_rows.get(name.split("/")[1], [])
        if rows or name in REQUIRED_TABLES:
            write_text_file(root / f"{name}{suffix}", "\n".join([text, *rows, ""]))
    return root
