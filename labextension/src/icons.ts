import { LabIcon } from '@jupyterlab/ui-components';

function icon(name: string, path: string): LabIcon {
  return new LabIcon({
    name: `jupyter-sandbox:${name}`,
    svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24"><path class="jp-icon3" fill="#616161" fill-rule="evenodd" d="${path}"/></svg>`,
  });
}

const SHIELD = 'M12 1.5 3.5 5v6.3c0 5.2 3.5 9.7 8.5 11.2 5-1.5 8.5-6 8.5-11.2V5z';
const HOLLOW = 'M12 3.7l6.5 2.6v5c0 4.1-2.6 7.7-6.5 9.1-3.9-1.4-6.5-5-6.5-9.1v-5z';
const RING = 'M12 2a10 10 0 1 0 0 20 10 10 0 0 0 0-20zm0 2a8 8 0 1 1 0 16 8 8 0 0 1 0-16z';

export const shieldIcon = icon('shield', `${SHIELD}M10.6 16.4l6.6-6.6-1.5-1.5-5.1 5.1-2.3-2.3-1.5 1.5z`);
export const hollowShieldIcon = icon('hollow-shield', SHIELD + HOLLOW);
export const noShieldIcon = icon('no-shield', `${SHIELD}${HOLLOW}M11 7h2v6h-2zm0 8h2v2h-2z`);
export const blockedIcon = icon('blocked', 'M12 2a10 10 0 1 0 0 20 10 10 0 0 0 0-20zM6.5 10.5h11v3h-11z');
export const warningIcon = icon('warning', 'M12 2.5 1.5 21h21zM11 9h2v6h-2zm0 8h2v2h-2z');
export const networkIcon = icon('network', 'M16 3l5 5-5 5V9H5V7h11zM8 11v4h11v2H8v4l-5-5z');
export const commandIcon = icon('command', 'M4.4 5 11.4 12l-7 7L3 17.6 8.6 12 3 6.4zM12 17h9v2h-9z');
export const rewindIcon = icon('rewind', 'M11.5 5v14L1.5 12zM22 5v14l-10-7z');
export const pausedIcon = icon('paused', `${SHIELD}M9 8h2v8H9zm4 0h2v8h-2z`);
export const eventIcon = icon('event', `${RING}M11 7h2v2h-2zm0 4h2v6h-2z`);
