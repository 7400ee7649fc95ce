"""Rows in the shapes of the published data sets, with small media files of their own."""

from tests.support import media


def avqa(number=0, **changes):
    return {
        "problem_id": number,
        "problem": "What makes the sound? 什么声音?",
        "data_type": "image_audio",
        "problem_type": "multiple choice",
        "options": ["A. a drill", "B. a kettle", "C. rain", "D. 猫"],
        "solution": "<answer>B</answer>",
        "path": {"image": "images/0.png", "audio": "audios/0.wav"},
        "data_source": "made up",
    } | changes


def aqa(**changes):
    return {
        "id": 1,
        "question_text": "What is ringing?",
        "multi_choice": ["a bell", "a phone", "A. A. Milne", 4],
        "answer": 1,
        "dataset_name": "AVQA",
        "audio_path": "audios/0.wav",
    } | changes


def omni(answer="sad", question="<video>\n<audio>\nHow does the speaker feel?"):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"video": "videos/long.mp4", "conversations": turns}


def time_r1(**changes):
    return {
        "video": "./videos/long.mp4",
        "duration": 12,
        "timestamp": [1, 2.5],
        "sentence": "the colours change",
        "qid": "made|up",
        "video_start": None,
        "video_end": None,
        "pred": [0.0, 3.0],
    } | changes


def mmau(choices=("a bell", "a phone", "rain", "a phone"), answer="a phone", **changes):
    fields = {"id": "m-1", "audio_id": "./audios/0.wav", "question": "What rings?", "choices": list(choices)}
    return fields | {"answer": answer, "dataset": "made up", "task": "sound", "category": "Reasoning"} | changes


MMAR = {"id": "r-1", "audio_path": "./audios/0.wav", "question": "Who?", "modality": "speech", "language": None}
DAILY = {
    "Question": "What follows?",
    "Choice": ["A. a bark", "B. She asks, 'Why?'"],
    "video_id": "x_1",
    "Type": "Order",
}
TVG = {"path": "./videos/long.mp4", "question": "it changes", "duration": 12.0, "start": None, "end": None}
WINDOW = {"video_start": 6, "video_end": 9.0, "duration": 3.0}
SAMPLES = {
    "avqa-r1-6k": [avqa(), avqa(1, solution="<answer>D</answer>")],
    "r1-aqa": [aqa(), aqa(answer=3)],
    "r1-omni": [omni(), omni("<think>She smiles.</think>\n<answer>happy</answer>")],
    "time-r1": [time_r1(), time_r1(**WINDOW), time_r1(video="videos/cut.mp4", **WINDOW)],
    "mmau": [mmau(), mmau(["G", "D", "E", "C"], "D", category=["Pitch", "Notes"])],
    "mmar": [MMAR | {"choices": ["A:min", "B:maj", ""], "answer": "B:maj"}],
    "daily-omni": [DAILY | {"Answer": "B"}],
    "tvgbench": [TVG | {"answer": "1.5-4.0"}, TVG | {"answer": "1-2", "start": 6, "end": 9, "duration": 3}],
}


def write_media(folder):
    for name in ("images", "audios", "videos"):
        (folder / name).mkdir()
    media.picture(folder / "images/0.png", 64, 64)
    media.wave(folder / "audios/0.wav", 0.5)
    media.clip(folder / "videos/long.mp4", 12, fps=4)
    media.clip(folder / "videos/cut.mp4", 3, fps=4)
    (folder / "Videos/x_1").mkdir(parents=True)
    media.clip(folder / "Videos/x_1/x_1_video.mp4")
    return folder
