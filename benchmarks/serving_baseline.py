"""The usual way to serve a Keras network: Flask, Pillow and `predict`.

    python benchmarks/serving_baseline.py MODEL.featboost

It builds the model's network in Keras, keeps its head, and prints the loopback link it listens on.
"""

import logging
import sys

import numpy as np
from flask import Flask, request
from PIL import Image
from werkzeug.serving import make_server

from featboost import load_model
from featboost.backbones import find_backbone


def main() -> None:
    model = load_model(sys.argv[1])
    card = model.card.extractors[0].network
    backbone = find_backbone(card.backbone)
    if backbone.framework != "keras":
        sys.exit(f"{card.backbone} is not a Keras network.")
    network, app = backbone.build(card.weights, card.pooling), Flask(__name__)

    @app.post("/api/predict")
    def predict() -> dict:
        image = Image.open(request.files["files"]).convert("RGB").resize((card.size, card.size))
        probabilities = model.probabilities(network.predict(np.asarray(image)[None], verbose=0))[0]
        return {"predictions": [{"prediction": model.classes[probabilities.argmax()]}]}

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    print(f"http://127.0.0.1:{server.port}/", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
