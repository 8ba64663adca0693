/** Keeps the keyboard's focus in the panel when the control that had it goes, as many do once they are used. */

const FOCUSABLE = ['[role=tree]', 'input', 'button'];

/** Focus the most useful control inside `node`. Returns false if there is none. */
export function focusWithin(node: Element): boolean {
  const found = FOCUSABLE.map(selector => node.querySelector<HTMLElement>(selector)).find(Boolean);
  found?.focus();
  return Boolean(found);
}

/** When the focused control leaves `root`, the focus goes to one in the nearest part around it that stays. */
export function keepFocus(root: HTMLElement): void {
  let around: Element[] = []; // The control that last had the focus, and its ancestors.

  const isDialog = (target: EventTarget | null) => target instanceof Element && target.closest('.jp-Dialog');
  const restore = () => {
    if (around[0]?.isConnected === false && document.activeElement === document.body) {
      around.some(node => node.isConnected && focusWithin(node));
    }
  };

  document.addEventListener('focusin', event => {
    const path = event.composedPath() as Element[];
    if (!isDialog(event.target)) {
      around = path.slice(0, path.indexOf(root) + 1);
    }
  });
  document.addEventListener('pointerdown', event => isDialog(event.target) || (around = []), true);
  new MutationObserver(restore).observe(root, { childList: true, subtree: true });
  // A dialog cannot hand the focus back to a control that went while it was open.
  new MutationObserver(restore).observe(document.body, { childList: true });
}
