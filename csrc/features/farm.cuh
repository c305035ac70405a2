// FarmHash's Fingerprint64, which has a formula of its own for each range of lengths.
#pragma once

#include "features/strings.cuh"

namespace serrate::features {

constexpr uint64_t kFarm0 = 0xc3a5c85c97cb3127;  // [rust: u64]
constexpr uint64_t kFarm1 = 0xb492b66fbe98f273;  // [rust: u64]
constexpr uint64_t kFarm2 = 0x9ae16a3b2f90404f;  // [rust: u64]

__device__ inline uint64_t shift_mix(uint64_t value) { return value ^ value >> 47; }

class Farm {
 public:
  __device__ static uint64_t of(const String& string) {
    const uint64_t length = string.length;
    if (length > 64) return in_rounds(string);
    if (length > 32) return up_to_64(string.words<4>(0), string.words<4>(length - 32), length);

    // Lanes with short strings of any length load together, and mix together.
    const Words<2> head = string.words<2>(0);
    if (length < 4) return below_4(head.at[0], length);
    const Words<2> tail = string.words<2>(length - 16);
    const uint64_t mul = k2 + 2 * length;
    Pair pair;
    if (length > 16) {
      pair = ends(head.at[0] * k1, head.at[1], tail.at[0], tail.at[1], mul);
    } else if (length >= 8) {
      const uint64_t a = head.at[0] + k2, b = tail.at[1];
      pair = {rotated(b, 37) * mul + a, (rotated(a, 25) + b) * mul};
    } else {
      pair = {length + 8 * uint64_t{uint32_t(head.at[0])}, tail.at[1] >> 32};
    }
    return mixed(pair, mul);
  }

 private:
  static constexpr uint64_t k0 = kFarm0, k1 = kFarm1, k2 = kFarm2;

  struct Pair {
    uint64_t first, second;
  };

  __device__ static uint64_t rotated(uint64_t value, int right) {
    return value >> right | value << (64 - right);
  }

  __device__ static uint64_t mixed(Pair pair, uint64_t mul) {
    return shift_mix((pair.second ^ shift_mix((pair.first ^ pair.second) * mul)) * mul) * mul;
  }

  __device__ static uint64_t below_4(uint32_t bytes, uint32_t length) {
    if (length == 0) return k2;
    const auto byte = [&](uint32_t index) { return bytes >> 8 * index & 0xff; };
    const uint64_t y = byte(0) + 256 * byte(length / 2), z = length + 4 * byte(length - 1);
    return shift_mix(y * k2 ^ z * k0) * k2;
  }

  // Combines a string's first two words with its last two.
  __device__ static Pair ends(uint64_t a, uint64_t b, uint64_t before_last, uint64_t last,
                              uint64_t mul) {
    const uint64_t c = last * mul;
    return {rotated(a + b, 43) + rotated(c, 30) + before_last * k2, a + rotated(b + k2, 18) + c};
  }

  __device__ static uint64_t up_to_64(Words<4> head, Words<4> tail, uint64_t length) {
    const uint64_t mul = k2 + 2 * length, a = head.at[0] * k2;
    const Pair outer = ends(a, head.at[1], tail.at[2], tail.at[3], mul);
    const uint64_t e = head.at[2] * mul, f = head.at[3];
    const uint64_t g = (outer.first + tail.at[0]) * mul, h = (mixed(outer, mul) + tail.at[1]) * mul;
    return mixed({rotated(e + f, 43) + rotated(g, 30) + h, e + rotated(f + a, 18) + g}, mul);
  }

  __device__ static Pair stirred(Words<4> words, uint64_t a, uint64_t b) {
    const uint64_t c = a + words.at[0], d = c + words.at[1] + words.at[2];
    return {d + words.at[3], rotated(b + c + words.at[3], 21) + rotated(d, 44) + c};
  }

  // Hashes more than 64 bytes, in rounds of 64. The last round takes the string's last 64 bytes,
  // and uses other constants.
  __device__ static uint64_t in_rounds(const String& string) {
    uint64_t x = 81 * k2 + string.word(0), y = 81 * k1 + 113, z = shift_mix(y * k2 + 113) * k2;
    Pair v = {}, w = {};
    uint64_t mul = k1;
    uint32_t weight = 1;
#pragma unroll 1
    for (int64_t done = 0; done < string.length; done += 64) {
      if (string.length - done <= 64) {
        mul = k1 + 2 * (z & 0xff), weight = 9;
        w.first += (string.length - 1) & 63, v.first += w.first, w.first += v.first;
      }
      const int64_t position = min(done, string.length - 64);
      const Words<4> low = string.words<4>(position), high = string.words<4>(position + 32);
      const uint64_t next_z = rotated(x + y + v.first + low.at[1], 37) * mul ^ w.second * weight;
      y = rotated(y + v.second + high.at[2], 42) * mul + v.first * weight + high.at[1];
      x = rotated(z + w.first, 33) * mul;
      z = next_z;
      v = stirred(low, v.second * mul, z + w.first);
      w = stirred(high, x + w.second, y + low.at[2]);
    }
    return mixed({mixed({v.first, w.first}, mul) + shift_mix(y) * k0 + z,
                  mixed({v.second, w.second}, mul) + x},
                 mul);
  }
};

}  // namespace serrate::features
