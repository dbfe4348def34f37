/**
 * Makes of a drawing what the model was trained on. Each of scikit-learn's digits was scaled to fill the height
 * of a 32×32 bitmap, in thick ink, and then counted in blocks of 4×4.
 *
 * A drawing is a list of strokes, and a stroke is a list of [x, y] in any unit.
 */

export const SIDE = 8;
const BLOCK = 4;
const FINE = SIDE * BLOCK;
const PEN = 2.9; // Its radius, in the bitmap's pixels.
const USUAL_WIDTH = 15; // Of the pen's path.
const MOST_STRETCH = 1.3; // A 1 must stay narrow.

/** Returns 64 numbers from 0 to 1, row by row. */
export function toPixels(strokes) {
  const segments = fitted(strokes).flatMap((stroke) =>
    stroke.map((point, index) => [stroke[Math.max(index - 1, 0)], point]),
  );
  const pixels = new Array(SIDE * SIDE).fill(0);
  for (let y = 0; y < FINE; y++) {
    for (let x = 0; x < FINE; x++) {
      if (segments.some(([from, to]) => distance([x + 0.5, y + 0.5], from, to) <= PEN)) {
        pixels[Math.floor(y / BLOCK) * SIDE + Math.floor(x / BLOCK)] += 1 / BLOCK ** 2;
      }
    }
  }
  return pixels;
}

/** Wherever and however large it was drawn, it fills the height, and the ink's weight is in the middle. */
function fitted(strokes) {
  const points = strokes.flat();
  const [[left, width], [top, height]] = [0, 1].map((axis) => extent(points.map((point) => point[axis])));
  const down = (FINE - 2 * PEN) / (Math.max(height, width / 2) || 1);
  const across = Math.min(down * MOST_STRETCH, USUAL_WIDTH / (width || 1e-9));
  const middle = inkMiddle(strokes) ?? left;
  return strokes.map((stroke) =>
    stroke.map(([x, y]) => [FINE / 2 + (x - middle) * across, FINE / 2 + (y - top - height / 2) * down]),
  );
}

function extent(values) {
  const least = values.reduce((a, b) => Math.min(a, b), Infinity);
  return [least, values.reduce((a, b) => Math.max(a, b), -Infinity) - least];
}

function inkMiddle(strokes) {
  let [sum, total] = [0, 0];
  for (const stroke of strokes) {
    stroke.slice(1).forEach(([x, y], index) => {
      const length = Math.hypot(x - stroke[index][0], y - stroke[index][1]);
      sum += (length * (x + stroke[index][0])) / 2;
      total += length;
    });
  }
  return total ? sum / total : undefined;
}

function distance([x, y], [fromX, fromY], [toX, toY]) {
  const [dx, dy] = [toX - fromX, toY - fromY];
  const along = Math.min(Math.max(((x - fromX) * dx + (y - fromY) * dy) / (dx * dx + dy * dy || 1), 0), 1);
  return Math.hypot(x - fromX - along * dx, y - fromY - along * dy);
}
