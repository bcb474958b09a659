// Two fingers on an element. `moved` is told how far apart they are, as a share of before, and their middle.
export function listenToPinch(node, moved) {
  let before = null;
  const follow = (event) => {
    const [first, second] = event.touches;
    const now = second && {
      x: (first.clientX + second.clientX) / 2,
      distance: Math.max(1, Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY)),
    };
    // Otherwise the browser takes the gesture, and scrolls or zooms the page.
    if (now && event.cancelable) event.preventDefault();
    if (now && before) moved(now.distance / before.distance, before.x, now.x);
    before = now;
  };
  for (const type of ["touchstart", "touchmove", "touchend", "touchcancel"]) {
    node.addEventListener(type, follow, { passive: false });
  }
}
