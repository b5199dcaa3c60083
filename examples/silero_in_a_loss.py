"""Trains a PyTorch filter so that Silero's voice detector, an ONNX file, hears a voice in noise.

    pip install torch silero-vad
    python examples/silero_in_a_loss.py

The detector is recurrent, and stays frozen. The gradient goes back through it, chunk by chunk.
"""

import importlib.resources

import torch

import samediff

RATE, CHUNK, CONTEXT, TAPS = 16000, 512, 64, 65

path = importlib.resources.files("silero_vad.data") / "silero_vad.onnx"
detector = samediff.load(path).to_torch().eval()


def chances_of_speech(audio):
    state, chances = torch.zeros(2, len(audio), 128), []
    for chunk in audio.unfold(1, CONTEXT + CHUNK, CHUNK).unbind(1):
        chance, state = detector(input=chunk, state=state, sr=RATE)
        chances.append(chance)
    return torch.cat(chances, 1)


def noisy_vowels(count):
    time = torch.arange(RATE // 3) / RATE
    phase = 2 * torch.pi * (110 + 60 * torch.rand(count, 1)) * (time + 0.3 * time**2)
    vowels = sum(torch.sin(k * phase) / (1 + (k - 5) ** 2 / 4) for k in range(1, 20))
    return 0.03 * vowels * torch.sin(9 * time) ** 2 + 0.1 * torch.randn(count, len(time))


torch.manual_seed(0)
cleaner = torch.nn.Conv1d(1, 1, TAPS, padding="same", bias=False)
torch.nn.init.dirac_(cleaner.weight)
optimizer = torch.optim.Adam(cleaner.parameters(), 0.01)
for step in range(41):
    chances = chances_of_speech(cleaner(noisy_vowels(8)[:, None])[:, 0])
    optimizer.zero_grad()
    (-chances.log().mean()).backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:2}: the mean chance of speech is {chances.mean().item():.2f}")
