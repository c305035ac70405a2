//! FarmHash's Fingerprint64, which has a formula of its own for each range of lengths.

use std::num::Wrapping;

use crate::features::cuda::{FARM0, FARM1, FARM2};

type Word = Wrapping<u64>;

const K0: Word = Wrapping(FARM0);
const K1: Word = Wrapping(FARM1);
const K2: Word = Wrapping(FARM2);

pub fn fingerprint(string: &[u8]) -> u64 {
    let len = string.len();
    let (length, mul) = (Wrapping(len as u64), K2 + Wrapping(2 * len as u64));
    let (byte, half, word) =
        (|at| read::<1>(string, at), |at| read::<4>(string, at), |at| read::<8>(string, at));
    let ends = |a: Word| {
        let (b, c) = (word(8), word(len - 8) * mul);
        (rotated(a + b, 43) + rotated(c, 30) + word(len - 16) * K2, a + rotated(b + K2, 18) + c)
    };
    let hash = match len {
        0 => K2,
        1..=3 => {
            let (y, z) = (byte(0) + (byte(len / 2) << 8), length + (byte(len - 1) << 2));
            shift_mix((y * K2) ^ (z * K0)) * K2
        }
        4..=7 => mixed((length + (half(0) << 3), half(len - 4)), mul),
        8..=16 => {
            let (a, b) = (word(0) + K2, word(len - 8));
            mixed((rotated(b, 37) * mul + a, (rotated(a, 25) + b) * mul), mul)
        }
        17..=32 => mixed(ends(word(0) * K1), mul),
        33..=64 => {
            let (a, e, f) = (word(0) * K2, word(16) * mul, word(24));
            let outer = ends(a);
            let g = (outer.0 + word(len - 32)) * mul;
            let h = (mixed(outer, mul) + word(len - 24)) * mul;
            mixed((rotated(e + f, 43) + rotated(g, 30) + h, e + rotated(f + a, 18) + g), mul)
        }
        _ => in_rounds(string),
    };
    hash.0
}

/// Hashes more than 64 bytes, in rounds of 64. The last round takes the string's last 64 bytes, and
/// uses other constants.
fn in_rounds(string: &[u8]) -> Word {
    let (len, seed, addend) = (string.len(), Wrapping(81), Wrapping(113));
    let (mut x, mut y) = (seed * K2 + read::<8>(string, 0), seed * K1 + addend);
    let mut z = shift_mix(y * K2 + addend) * K2;
    let [mut v, mut w] = [(Wrapping(0), Wrapping(0)); 2];
    let (mut mul, mut weight) = (K1, Wrapping(1));
    for done in (0..len).step_by(64) {
        if len - done <= 64 {
            (mul, weight) = (K1 + ((z & Wrapping(0xff)) << 1), Wrapping(9));
            w.0 += (len as u64 - 1) % 64;
            v.0 += w.0;
            w.0 += v.0;
        }
        let block = &string[done.min(len - 64)..][..64];
        let [low, high] = [0, 32].map(|at| [0, 8, 16, 24].map(|step| read::<8>(block, at + step)));
        let next_z = (rotated(x + y + v.0 + low[1], 37) * mul) ^ (w.1 * weight);
        y = rotated(y + v.1 + high[2], 42) * mul + v.0 * weight + high[1];
        (x, z) = (rotated(z + w.0, 33) * mul, next_z);
        (v, w) = (stirred(low, v.1 * mul, z + w.0), stirred(high, x + w.1, y + low[2]));
    }
    mixed((mixed((v.0, w.0), mul) + shift_mix(y) * K0 + z, mixed((v.1, w.1), mul) + x), mul)
}

fn stirred(words: [Word; 4], a: Word, b: Word) -> (Word, Word) {
    let c = a + words[0];
    let d = c + words[1] + words[2];
    (d + words[3], rotated(b + c + words[3], 21) + rotated(d, 44) + c)
}

fn mixed((first, second): (Word, Word), mul: Word) -> Word {
    shift_mix((second ^ shift_mix((first ^ second) * mul)) * mul) * mul
}

fn shift_mix(word: Word) -> Word {
    Wrapping(super::shift_mix(word.0))
}

fn rotated(word: Word, right: u32) -> Word {
    Wrapping(word.0.rotate_right(right))
}

/// Reads a little-endian integer of `BYTES` bytes.
fn read<const BYTES: usize>(string: &[u8], at: usize) -> Word {
    let mut bytes = [0; 8];
    bytes[..BYTES].copy_from_slice(&string[at..at + BYTES]);
    Wrapping(u64::from_le_bytes(bytes))
}
