/**
 * The exact (ε, δ) of one Gaussian mechanism, as runtime/accounting/gaussian.py has it.
 *
 * δ(ε) = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ), by Theorem 8 of arXiv:1805.06530.
 */

const ROUND_OFF = 2e-14; // Ten times Python's, as erfcx below is less exact than SciPy's.
const MARGIN = 1e-11;

/**
 * The least ε at this δ, never understated. Infinite when it is too large for a number.
 * @param {number} mu The sensitivity over the standard deviation.
 * @param {number} delta
 */
export function gaussianEpsilon(mu, delta) {
  if (mu === Infinity) return Infinity;

  // In t = ε/μ − μ/2, and with the scaled error function, nothing overflows however large μ is.
  const isEnough = (/** @type {number} */ t) => {
    const tail = erfcx(t / Math.SQRT2);
    const share = Math.max(1 - erfcx((t + mu) / Math.SQRT2) / tail, 0) + ROUND_OFF;
    return Math.log(tail / 2) - (t * t) / 2 + Math.log(share) <= Math.log(delta);
  };

  let [low, high] = [Math.max(-mu / 2, -10), 40]; // Below −10, δ rounds to 1.
  if (isEnough(low)) return mu * (low + mu / 2);
  for (let step = 0; step < 60; step++) {
    const middle = (low + high) / 2;
    if (isEnough(middle)) high = middle;
    else low = middle;
  }
  return mu * (high + MARGIN + mu / 2) * (1 + ROUND_OFF);
}

/**
 * exp(x²) erfc(x): by the power series of erf near 0, and by Laplace's continued fraction beyond.
 * @param {number} x
 * @returns {number}
 */
function erfcx(x) {
  if (x < 0) return 2 * Math.exp(x * x) - erfcx(-x);
  if (x < 1) {
    let series = 1;
    for (let n = 30; n > 0; n--) series = 1 + (series * 2 * x * x) / (2 * n + 1);
    return Math.exp(x * x) - (2 * x * series) / Math.sqrt(Math.PI);
  }
  let fraction = x;
  for (let n = 300; n > 0; n--) fraction = x + n / 2 / fraction;
  return 1 / Math.sqrt(Math.PI) / fraction;
}
