"""Translate English with T5 and beam search. Needs the `hub` extra."""

import argparse

import numpy as np
from tokenizers import Tokenizer

import jaxformer as jf

MODEL = "google-t5/t5-small"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sentences", nargs="*", default=["The house is wonderful.", "Thank you very much."])
parser.add_argument("--to", choices=["German", "French", "Romanian"], default="German")
parser.add_argument("--beams", type=int, default=4)
args = parser.parse_args()

(params, cfg), info = jf.from_pretrained(MODEL), jf.pretrained_info(MODEL)
tokenizer = Tokenizer.from_pretrained(MODEL)
tokenizer.enable_padding()
encoded = tokenizer.encode_batch([f"translate English to {args.to}: {text}" for text in args.sentences])

source, mask = np.array([e.ids for e in encoded]), jf.Mask(valid=np.array([e.attention_mask for e in encoded]))
beams, _ = jf.beam_search(
    params,
    [info.start_ids] * len(source),
    cfg,
    beams=args.beams,
    max_new_tokens=2 * source.shape[1],
    eos_id=info.eos_ids,
    context=jf.encode_source(params, source, cfg, mask=mask),
    context_mask=mask,
)
print("\n".join(tokenizer.decode_batch(beams[:, 0].tolist())))
