// Runs each sample's pixel program on a batch of images of one size.
//
// `steps.py` defines the programs, and `launches.py` packs the argument.
//
// An image is cut into tiles, and each tile gets a block. So 64 images of 224x224 are 1,600
// blocks, where an H100 holds at most 1,056 at a time. A thread carries a pixel through many steps
// in its registers. Blocks cannot wait for each other, so a step that needs other pixels of the
// image must be the first of a launch. The launch before it has then written the whole image,
// and has counted its histogram if the step needs one.
//
// The file includes nothing, so NVRTC compiles it as it is. The tests compile the same text for
// the host. Compile it without fused multiply-adds, which would round differently from Pillow.

enum Code {
  IDENTITY,
  BRIGHTNESS,
  SATURATION,
  HUE,
  GRAY,
  PERMUTE_CHANNELS,
  POSTERIZE,
  SOLARIZE,
  SOLARIZE_ADD,
  NOISE_ON_LEVELS,
  BEGIN_BLEND,
  END_CHAIN,
  END_BLEND,
  NORMALIZE,
  NOISE_ON_FLOATS,
  ERASE,
  ERASE_WITH_NOISE,
  FLIP,
  SHARPNESS,
  WARP_NEAREST,
  WARP_BILINEAR,
  WARP_BICUBIC,
  BLUR_ACROSS,
  BLUR_DOWN,
  MIXUP,
  CUTMIX,
  CONTRAST,
  AUTOCONTRAST,
  EQUALIZE,
};

constexpr int LEVELS = 256;
constexpr int HISTOGRAM_SIZE = 3 * LEVELS;

// A batch of uint8 or float images with one or three channels. The strides count values.
struct Images {
  void* data;
  int is_float;
  int channels;
  int pixel_stride;
  int channel_stride;
};

struct Launch {
  Images source;
  Images target;     // without data where the launch only counts histograms
  Images original;   // AugMix's image before its chains
  Images blend;      // AugMix's weighted sum so far
  const float* programs;
  const float* noise;
  const int* source_histograms;
  int* target_histograms;  // zero before the launch
  int samples;
  int height;
  int width;
  int tiles;         // of one image
  int tile_pixels;
  int steps;         // of one program
  int step_size;
  int first_step;    // this launch runs the steps from here ...
  int stop_step;     // ... up to, but not including, this one
  int partner_offset;
};

// A gray pixel has three equal channels.
struct Pixel {
  float channel[3];
};

struct Position {
  int sample;
  int y;
  int x;
};

// ---- Memory

__device__ inline float clamp(float value, float low, float high) {
  return fminf(fmaxf(value, low), high);
}

__device__ inline float round_level(float value) { return floorf(clamp(value + 0.5f, 0, 255)); }

__device__ inline long long offset_of(const Launch& launch, const Images& images, Position at) {
  long long image_size = (long long)launch.height * launch.width * images.channels;
  long long pixel = (long long)at.y * launch.width + at.x;
  return at.sample * image_size + pixel * images.pixel_stride;
}

__device__ inline Pixel load(const Launch& launch, const Images& images, Position at) {
  long long offset = offset_of(launch, images, at);
  long long stride = images.channels == 1 ? 0 : images.channel_stride;
  Pixel pixel;
  for (int c = 0; c < 3; c++) {
    if (images.is_float) {
      pixel.channel[c] = ((const float*)images.data)[offset + c * stride];
    } else {
      pixel.channel[c] = ((const unsigned char*)images.data)[offset + c * stride];
    }
  }
  return pixel;
}

__device__ inline void store(const Launch& launch, const Images& images, Position at, Pixel pixel) {
  long long offset = offset_of(launch, images, at);
  long long stride = images.channel_stride;
  for (int c = 0; c < 3; c++) {
    if (c == images.channels) break;
    if (images.is_float) {
      ((float*)images.data)[offset + c * stride] = pixel.channel[c];
    } else {
      ((unsigned char*)images.data)[offset + c * stride] = round_level(pixel.channel[c]);
    }
  }
}

__device__ inline Pixel neighbour(const Launch& launch, Position at, int y, int x) {
  return load(launch, launch.source, {at.sample, y, x});
}

__device__ inline Pixel partner(const Launch& launch, Position at) {
  int sample = (at.sample + launch.samples - launch.partner_offset) % launch.samples;
  return load(launch, launch.source, {sample, at.y, at.x});
}

// ---- Arithmetic on pixels

__device__ inline Pixel all_channels(float value) { return {{value, value, value}}; }

__device__ inline Pixel colour(const float* numbers) {
  return {{numbers[0], numbers[1], numbers[2]}};
}

__device__ inline Pixel add_weighted(Pixel sum, float weight, Pixel pixel) {
  for (int c = 0; c < 3; c++) sum.channel[c] += weight * pixel.channel[c];
  return sum;
}

__device__ inline Pixel rounded(Pixel pixel) {
  for (int c = 0; c < 3; c++) pixel.channel[c] = round_level(pixel.channel[c]);
  return pixel;
}

// ---- Colour, with Pillow's formulas and rounding

__device__ inline int gray_level(Pixel pixel) {
  int red = pixel.channel[0], green = pixel.channel[1], blue = pixel.channel[2];
  return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

// A factor of 0 gives the base, and one of 1 the level itself.
__device__ inline float enhance_level(float base, float level, float factor) {
  return floorf(clamp(base + factor * (level - base), 0, 255));
}

__device__ inline Pixel enhance(Pixel base, Pixel pixel, float factor) {
  for (int c = 0; c < 3; c++) {
    pixel.channel[c] = enhance_level(base.channel[c], pixel.channel[c], factor);
  }
  return pixel;
}

// A hue is a place on a circle that is six times as long as the pixel's chroma.
__device__ inline Pixel turn_hue(Pixel pixel, float turn) {
  float red = pixel.channel[0], green = pixel.channel[1], blue = pixel.channel[2];
  float top = fmaxf(red, fmaxf(green, blue));
  float chroma = top - fminf(red, fminf(green, blue));
  float hue = 4 * chroma + red - green;
  if (green == top) hue = 2 * chroma + blue - red;
  if (red == top) hue = green - blue;
  float sixths = (turn - floorf(turn)) * 6;
  hue += floorf(sixths * chroma + 0.5f);
  if (hue < 0) hue += 6 * chroma;
  if (hue >= 6 * chroma) hue -= 6 * chroma;
  // Each channel lies below the brightest by an amount that depends on the hue.
  return {{top - clamp(2 * chroma - fabsf(hue - 3 * chroma), 0, chroma),
           top - clamp(fabsf(hue - 2 * chroma) - chroma, 0, chroma),
           top - clamp(fabsf(hue - 4 * chroma) - chroma, 0, chroma)}};
}

// An index that is not a constant would move the pixel out of the registers.
__device__ inline float channel_of(Pixel pixel, int c) {
  if (c == 0) return pixel.channel[0];
  return c == 1 ? pixel.channel[1] : pixel.channel[2];
}

__device__ inline Pixel permute_channels(Pixel pixel, int order) {
  return {{channel_of(pixel, order / 9), channel_of(pixel, order / 3 % 3),
           channel_of(pixel, order % 3)}};
}

__device__ inline Pixel posterize(Pixel pixel, float bits) {
  int mask = 0xFF00 >> (int)clamp(bits, 0, 8);
  for (int c = 0; c < 3; c++) pixel.channel[c] = (int)pixel.channel[c] & mask;
  return pixel;
}

__device__ inline Pixel solarize(Pixel pixel, float threshold) {
  for (int c = 0; c < 3; c++) {
    if (pixel.channel[c] >= threshold) pixel.channel[c] = 255 - pixel.channel[c];
  }
  return pixel;
}

__device__ inline Pixel solarize_add(Pixel pixel, float amount) {
  for (int c = 0; c < 3; c++) {
    if (pixel.channel[c] < 128) pixel.channel[c] = floorf(clamp(pixel.channel[c] + amount, 0, 255));
  }
  return pixel;
}

// ---- Filters

// The outermost pixels stay as they are.
__device__ inline Pixel sharpen(const Launch& launch, Position at, Pixel pixel, float factor) {
  if (at.y == 0 || at.x == 0 || at.y == launch.height - 1 || at.x == launch.width - 1) return pixel;
  Pixel sum = add_weighted(all_channels(0), 4, pixel);
  for (int y = at.y - 1; y <= at.y + 1; y++) {
    for (int x = at.x - 1; x <= at.x + 1; x++) {
      sum = add_weighted(sum, 1, neighbour(launch, at, y, x));
    }
  }
  Pixel smooth = rounded(add_weighted(all_channels(0), 1.0f / 13, sum));
  return enhance(smooth, pixel, factor);
}

// Beyond a border the image is mirrored at its last pixel, or else that pixel is repeated.
__device__ inline int index_inside(int index, int length, bool mirrors) {
  if (index >= 0 && index < length) return index;
  if (!mirrors || length == 1) return index < 0 ? 0 : length - 1;
  int period = 2 * (length - 1);
  int phase = (index < 0 ? -index : index) % period;
  return phase < length ? phase : period - phase;
}

__device__ inline Pixel blur(const Launch& launch, Position at, bool across, const float* numbers) {
  bool mirrors = numbers[0];
  int reach = numbers[1];
  const float* weights = numbers + 2;
  Pixel sum = all_channels(0);
  for (int offset = -reach; offset <= reach; offset++) {
    int y = across ? at.y : index_inside(at.y + offset, launch.height, mirrors);
    int x = across ? index_inside(at.x + offset, launch.width, mirrors) : at.x;
    sum = add_weighted(sum, weights[offset < 0 ? -offset : offset], neighbour(launch, at, y, x));
  }
  return rounded(sum);
}

__device__ inline Pixel pixel_or_fill(const Launch& launch, Position at, int y, int x, Pixel fill) {
  if (y < 0 || x < 0 || y >= launch.height || x >= launch.width) return fill;
  return neighbour(launch, at, y, x);
}

// The bilinear filter has a radius of 1, and the bicubic one, with a = -0.75, of 2.
template <int RADIUS>
__device__ inline float filter_weight(float distance) {
  float d = fabsf(distance);
  if (RADIUS == 1) return 1 - d;
  if (d <= 1) return (1.25f * d - 2.25f) * d * d + 1;
  return ((3.75f - 0.75f * d) * d - 6) * d + 3;
}

// Here a pixel's centre has whole coordinates.
template <int RADIUS>
__device__ inline Pixel interpolate(const Launch& launch, Position at, float y, float x,
                                    Pixel fill) {
  int top = (int)floorf(y) + 1 - RADIUS;
  int left = (int)floorf(x) + 1 - RADIUS;
  Pixel sum = all_channels(0);
#pragma unroll 1
  for (int row = top; row < top + 2 * RADIUS; row++) {
    Pixel row_sum = all_channels(0);
    for (int column = left; column < left + 2 * RADIUS; column++) {
      Pixel pixel = pixel_or_fill(launch, at, row, column, fill);
      row_sum = add_weighted(row_sum, filter_weight<RADIUS>(column - x), pixel);
    }
    sum = add_weighted(sum, filter_weight<RADIUS>(row - y), row_sum);
  }
  return rounded(sum);
}

__device__ inline Pixel warp(const Launch& launch, Position at, int code, const float* numbers) {
  const float* matrix = numbers;
  Pixel fill = colour(numbers + 6);
  float x = matrix[0] * (at.x + 0.5f) + (matrix[1] * (at.y + 0.5f) + matrix[2]);
  float y = matrix[3] * (at.x + 0.5f) + (matrix[4] * (at.y + 0.5f) + matrix[5]);
  // Further out there is only the fill, and a coordinate might not fit an int.
  x = clamp(x, -2, launch.width + 2);
  y = clamp(y, -2, launch.height + 2);
  if (code == WARP_NEAREST) return pixel_or_fill(launch, at, floorf(y), floorf(x), rounded(fill));
  if (code == WARP_BILINEAR) return interpolate<1>(launch, at, y - 0.5f, x - 0.5f, fill);
  return interpolate<2>(launch, at, y - 0.5f, x - 0.5f, fill);
}

__device__ inline Pixel flip(const Launch& launch, Position at, bool down, bool across) {
  int y = down ? launch.height - 1 - at.y : at.y;
  int x = across ? launch.width - 1 - at.x : at.x;
  return neighbour(launch, at, y, x);
}

// ---- Noise, boxes and normalizing

// A stretch of the noise holds its pixels one after another. `numbers` are its start and channels.
__device__ inline Pixel noise_at(const Launch& launch, const float* numbers, long long pixel) {
  int channels = numbers[1];
  const float* values = launch.noise + (long long)numbers[0] + pixel * channels;
  return channels == 1 ? all_channels(values[0]) : colour(values);
}

__device__ inline Pixel add_noise(const Launch& launch, Position at, Pixel pixel,
                                  const float* numbers) {
  float sigma = numbers[2], mean = numbers[3];
  Pixel noise = noise_at(launch, numbers, (long long)at.y * launch.width + at.x);
  for (int c = 0; c < 3; c++) pixel.channel[c] += noise.channel[c] * sigma + mean;
  return pixel;
}

__device__ inline Pixel clip_to_white(Pixel pixel) {
  for (int c = 0; c < 3; c++) pixel.channel[c] = clamp(pixel.channel[c], 0, 1);
  return pixel;
}

// The pixel's number within a box, row by row, or -1 outside it.
__device__ inline long long index_in_box(Position at, const float* box) {
  int y = at.y - (int)box[0], x = at.x - (int)box[1];
  int height = box[2], width = box[3];
  if (y < 0 || x < 0 || y >= height || x >= width) return -1;
  return (long long)y * width + x;
}

__device__ inline Pixel normalize(Pixel pixel, Pixel mean, Pixel scale) {
  for (int c = 0; c < 3; c++) {
    pixel.channel[c] = (pixel.channel[c] - mean.channel[c]) * scale.channel[c];
  }
  return pixel;
}

// ---- Steps that look each level up in a table, which follows from the image's histogram

__device__ inline bool needs_histogram(int code) { return code >= CONTRAST; }

struct ChannelSummary {
  int lowest;
  int highest;
  int at_highest;  // how many pixels have the highest level
  int pixels;
  long long sum;   // of all pixels' levels
};

// It also replaces each count by the number of pixels below that level.
__device__ inline ChannelSummary summarize(int* counts) {
  ChannelSummary summary = {};
  for (int level = 0; level < LEVELS; level++) {
    int count = counts[level];
    counts[level] = summary.pixels;
    if (count == 0) continue;
    if (summary.pixels == 0) summary.lowest = level;
    summary.highest = level;
    summary.at_highest = count;
    summary.pixels += count;
    summary.sum += (long long)level * count;
  }
  return summary;
}

__device__ inline int table_entry(const float* step, const ChannelSummary& summary, int level,
                                  int pixels_below) {
  int code = step[0];
  if (code == CONTRAST) {
    float mean = floor((double)summary.sum / summary.pixels + 0.5);
    return enhance_level(mean, level, step[1]);
  }
  if (code == AUTOCONTRAST) {
    if (summary.highest == summary.lowest) return level;
    double scale = 255.0 / (summary.highest - summary.lowest);
    return clamp((int)(level * scale - summary.lowest * scale), 0, 255);
  }
  int pixels_a_level = (summary.pixels - summary.at_highest) / 255;
  if (pixels_a_level == 0) return level;
  return clamp((pixels_below + pixels_a_level / 2) / pixels_a_level, 0, 255);
}

// All threads of a block call this together.
__device__ inline void make_table(const float* step, const int* histogram, int* table) {
  __shared__ ChannelSummary summaries[3];
  for (int i = threadIdx.x; i < HISTOGRAM_SIZE; i += blockDim.x) table[i] = histogram[i];
  __syncthreads();
  for (int c = threadIdx.x; c < 3; c += blockDim.x) summaries[c] = summarize(table + c * LEVELS);
  __syncthreads();
  for (int i = threadIdx.x; i < HISTOGRAM_SIZE; i += blockDim.x) {
    // A contrast has counted only the gray levels, in the first channel.
    int c = (int)step[0] == CONTRAST ? 0 : i / LEVELS;
    table[i] = table_entry(step, summaries[c], i % LEVELS, table[i]);
  }
  __syncthreads();
}

__device__ inline Pixel look_up(Pixel pixel, const int* table) {
  for (int c = 0; c < 3; c++) pixel.channel[c] = table[c * LEVELS + (int)pixel.channel[c]];
  return pixel;
}

__device__ inline void count_pixel(int next_code, Pixel pixel, int* counts) {
  if (next_code == CONTRAST) {
    atomicAdd(&counts[gray_level(pixel)], 1);
    return;
  }
  for (int c = 0; c < 3; c++) atomicAdd(&counts[c * LEVELS + (int)pixel.channel[c]], 1);
}

// ---- The interpreter

// A block has one sample, so all its threads take the same case.
__device__ inline Pixel run_step(const Launch& launch, Position at, const float* step,
                                 const int* table, Pixel pixel) {
  int code = step[0];
  const float* numbers = step + 1;
  switch (code) {
    case BRIGHTNESS:
      return enhance(all_channels(0), pixel, numbers[0]);
    case SATURATION:
      return enhance(all_channels(gray_level(pixel)), pixel, numbers[0]);
    case HUE:
      return turn_hue(pixel, numbers[0]);
    case GRAY:
      return all_channels(gray_level(pixel));
    case PERMUTE_CHANNELS:
      return permute_channels(pixel, numbers[0]);
    case POSTERIZE:
      return posterize(pixel, numbers[0]);
    case SOLARIZE:
      return solarize(pixel, numbers[0]);
    case SOLARIZE_ADD:
      return solarize_add(pixel, numbers[0]);
    case NOISE_ON_LEVELS:
      return rounded(add_noise(launch, at, pixel, numbers));
    case BEGIN_BLEND:
      store(launch, launch.original, at, pixel);
      store(launch, launch.blend, at, add_weighted(all_channels(0), numbers[0], pixel));
      return pixel;
    case END_CHAIN:
      pixel = add_weighted(load(launch, launch.blend, at), numbers[0], pixel);
      store(launch, launch.blend, at, pixel);
      return load(launch, launch.original, at);
    case END_BLEND:
      return rounded(load(launch, launch.blend, at));
    case NORMALIZE:
      return normalize(pixel, colour(numbers), colour(numbers + 3));
    case NOISE_ON_FLOATS:
      pixel = add_noise(launch, at, pixel, numbers);
      return numbers[4] ? clip_to_white(pixel) : pixel;
    case ERASE:
      return index_in_box(at, numbers) < 0 ? pixel : colour(numbers + 4);
    case ERASE_WITH_NOISE: {
      long long index = index_in_box(at, numbers);
      return index < 0 ? pixel : noise_at(launch, numbers + 4, index);
    }
    case FLIP:
      return flip(launch, at, numbers[0], numbers[1]);
    case SHARPNESS:
      return sharpen(launch, at, pixel, numbers[0]);
    case WARP_NEAREST:
    case WARP_BILINEAR:
    case WARP_BICUBIC:
      return warp(launch, at, code, numbers);
    case BLUR_ACROSS:
    case BLUR_DOWN:
      return blur(launch, at, code == BLUR_ACROSS, numbers);
    case MIXUP:
      pixel = add_weighted(all_channels(0), numbers[0], pixel);
      return add_weighted(pixel, 1 - numbers[0], partner(launch, at));
    case CUTMIX:
      return index_in_box(at, numbers) < 0 ? pixel : partner(launch, at);
    case CONTRAST:
    case AUTOCONTRAST:
    case EQUALIZE:
      return look_up(pixel, table);
    default:
      return pixel;
  }
}

extern "C" __global__ void run_programs(const Launch launch) {
  __shared__ int table[HISTOGRAM_SIZE];
  __shared__ int counts[HISTOGRAM_SIZE];

  const int sample = blockIdx.x / launch.tiles;
  const int tile = blockIdx.x % launch.tiles;
  const float* program = launch.programs + (long long)sample * launch.steps * launch.step_size;
  const float* first_step = program + launch.first_step * launch.step_size;
  const float* stop_step = program + launch.stop_step * launch.step_size;
  const long long histogram_offset = (long long)sample * HISTOGRAM_SIZE;

  // These conditions hold for all of a block's threads or for none, as its barriers need.
  const int next_code = launch.stop_step < launch.steps ? (int)stop_step[0] : IDENTITY;
  const bool is_counting = needs_histogram(next_code);
  if (!is_counting && !launch.target.data) return;
  if (first_step < stop_step && needs_histogram(first_step[0])) {
    make_table(first_step, launch.source_histograms + histogram_offset, table);
  }
  if (is_counting) {
    for (int i = threadIdx.x; i < HISTOGRAM_SIZE; i += blockDim.x) counts[i] = 0;
    __syncthreads();
  }

  // Neighbouring threads take neighbouring pixels, so their reads and writes coalesce.
  const int tile_start = tile * launch.tile_pixels;
  const int tile_stop = min(tile_start + launch.tile_pixels, launch.height * launch.width);
  for (int index = tile_start + threadIdx.x; index < tile_stop; index += blockDim.x) {
    const Position at = {sample, index / launch.width, index % launch.width};
    Pixel pixel = load(launch, launch.source, at);
    for (const float* step = first_step; step < stop_step; step += launch.step_size) {
      pixel = run_step(launch, at, step, table, pixel);
    }
    if (launch.target.data) store(launch, launch.target, at, pixel);
    if (is_counting) count_pixel(next_code, pixel, counts);
  }

  if (is_counting) {
    __syncthreads();
    for (int i = threadIdx.x; i < HISTOGRAM_SIZE; i += blockDim.x) {
      if (counts[i]) atomicAdd(&launch.target_histograms[histogram_offset + i], counts[i]);
    }
  }
}
