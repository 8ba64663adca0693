/** The overview's row for the sandbox's ports: what is listening, and buttons to open and close each one. */

import { closeIcon, launchIcon } from '@jupyterlab/ui-components';
import React, { useEffect, useState } from 'react';

import { showMessage } from '../actions';
import type { Port, PortList } from '../api-types';
import { inert, messageOf } from '../format';
import type { KernelModel } from '../kernel-model';
import { IconButton } from './components';

/** Milliseconds between two listings at the least. Each one makes the guest look through its sockets. */
const LIST_INTERVAL = 2_000;
/** Ports from here up were probably chosen by the system, for a program's own use. They start folded away. */
const CHOSEN_BY_SYSTEM = 16_000;
const PROBE_PATH = '/.jupyter-sandbox/probe';
const PROBE_TIMEOUT = 10_000;

/** The server cannot tell a browser on its own machine from one behind an SSH tunnel or a published port. */
async function isReachable(url: string): Promise<boolean> {
  const init: RequestInit = {
    mode: 'no-cors',
    credentials: 'omit',
    signal: AbortSignal.timeout(PROBE_TIMEOUT),
  };
  return fetch(new URL(PROBE_PATH, url), init).then(
    () => true,
    () => false,
  );
}

async function open(kernel: KernelModel, { port, open: wasOpen }: Port): Promise<void> {
  const { url } = await kernel.api.forward(kernel.id, port);
  if (await isReachable(url)) {
    window.open(url, '_blank', 'noopener,noreferrer');
    return;
  }
  if (!wasOpen) {
    await kernel.api.unforward(kernel.id, port);
  }
  throw new Error(
    'This browser cannot reach the page’s own host name, which exists only on Jupyter’s machine. If you ' +
      `use an SSH tunnel, run \`jupyter sandbox forward ${kernel.id.slice(0, 8)} ${port}\` there, and ` +
      'tunnel the port that it prints too.',
  );
}

/** The last list is kept while the next is on its way, or if the sandbox is too busy to give one. */
function usePorts(kernel: KernelModel, version: number): PortList | undefined {
  const [state, setState] = useState<{ id: string; list: PortList }>();
  const [asking, setAsking] = useState(false);
  const [asked, setAsked] = useState('');
  const { id, api, refreshed } = kernel;
  const due = `${id} ${Math.floor(refreshed / LIST_INTERVAL)} ${version}`;
  useEffect(() => {
    if (!asking && asked !== due) {
      setAsking(true);
      setAsked(due);
      void api
        .ports(id)
        .then(list => setState({ id, list }))
        .catch(() => undefined)
        .then(() => setAsking(false));
    }
  }, [due, asking]);
  return state?.id === id ? state.list : undefined;
}

export function Ports({ kernel }: { kernel: KernelModel }): React.JSX.Element | null {
  const [version, setVersion] = useState(0);
  const [unfolded, setUnfolded] = useState(false);
  const list = usePorts(kernel, version);
  if (!list?.ports.length) {
    return null;
  }
  const attempt = (failure: string, work: Promise<unknown>) =>
    work
      .finally(() => setVersion(last => last + 1))
      .catch(error => showMessage(failure, <p>{messageOf(error)}</p>));
  const shown = list.ports.filter(each => unfolded || each.open || each.port < CHOSEN_BY_SYSTEM);
  const folded = list.ports.length - shown.length;
  return (
    <>
      <dt>Ports</dt>
      <dd data-fact="Ports">
        <ul className="jp-Sandbox-ports">
          {shown.map(each => {
            const { port, command, refusal } = each;
            const what = command === null ? 'nothing is listening' : inert(command);
            return (
              <li key={port}>
                <span className="jp-Sandbox-portNumber">{port}</span>
                <span className="jp-Sandbox-portCommand" title={what}>
                  {what}
                </span>
                {each.open ? (
                  <span className="jp-Sandbox-chip">
                    open
                    <IconButton
                      icon={closeIcon}
                      label={`Close port ${port}`}
                      onClick={() =>
                        attempt('The Port Was Not Closed', kernel.api.unforward(kernel.id, port))
                      }
                    />
                  </span>
                ) : (
                  (list.obstacle ?? refusal) && (
                    <span className="jp-Sandbox-chip" title={list.obstacle ?? refusal ?? ''}>
                      {list.obstacle ? 'unavailable' : 'not allowed'}
                    </span>
                  )
                )}
                <IconButton
                  icon={launchIcon}
                  label={`Open port ${port} in a new tab`}
                  onClick={() => attempt('The Port Was Not Opened', open(kernel, each))}
                />
              </li>
            );
          })}
          {folded > 0 && (
            <li>
              <button className="jp-Sandbox-portMore" onClick={() => setUnfolded(true)}>
                Show {folded} with high numbers
              </button>
            </li>
          )}
        </ul>
      </dd>
    </>
  );
}
