#!/usr/bin/env bash
# Train, publish, run on the edge, send hard cases to the cloud, retrain, promote.
set -euo pipefail
here=$(dirname "$0")
cloud=${SEDNA_LIKE_LISTEN:-127.0.0.1:7364}

echo "1. Four clinics train both models on recordings of the right arm."
python "$here/prepare.py"
sedna-like simulate --job small --estimator "$here/model.py:Small" --rounds 20 --param epochs=2 \
    --train-data data/clinics/*.npz
sedna-like simulate --job big --estimator "$here/model.py:Big" --rounds 10 --param epochs=2 \
    --train-data data/clinics/*.npz

echo "2. Publish them, and convert the small one for the watch."
sedna-like export --job big --estimator "$here/model.py:Big" --alias production
sedna-like export --job small --estimator "$here/model.py:Small" --alias production
convert=(sedna-like export --model small@production --format litert --name small-litert)
"${convert[@]}" --alias production

echo "3. The cloud serves the big model, and hands the small one to the watch."
sedna-like serve --model big@production --share small-litert --listen "$cloud" 2> serve.log &
server=$!
trap 'kill $server' EXIT
until grep -qs "Serving on" serve.log; do kill -0 $server; sleep 0.2; done
python "$here/watch.py" "$cloud" data/unseen/right.npz
sedna-like incremental take watch/hard.db hard/right.npz

echo "4. The patients move the watch to the left arm. Its hard examples are labelled."
python "$here/watch.py" "$cloud" data/left.npz
sedna-like incremental take watch/hard.db hard/left.npz
python "$here/label.py" hard/left.npz labelled/left.npz
python "$here/watch.py" "$cloud" data/unseen/left.npz

echo "5. Retrain, promote if better, and convert. The watch fetches the new version."
sedna-like incremental --model small@production --new-data labelled \
    --old-data data/clinics/clinic-1.npz --valid-data data/unseen --param epochs=40
"${convert[@]}" --alias production
python "$here/watch.py" "$cloud" data/unseen/left.npz
sedna-like models list
